"""One model search, from the compiler's result to the files on disk."""

from kernelwright.core.attempts import Attempt, Exchange, ModelUse
from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder, ensure_writable, write_atomically
from kernelwright.core.record import Progress
from kernelwright.core.report import Report
from kernelwright.core.sampling import pass_at, sample_counts
from kernelwright.llm.budget import Ledger
from kernelwright.llm.client import Client, Model
from kernelwright.search.job import Job
from kernelwright.search.llm import assembly
from kernelwright.search.llm.abridging import abridged
from kernelwright.search.llm.candidate_evaluator import CandidateEvaluator
from kernelwright.search.llm.engine import Engine
from kernelwright.search.llm.memory import MEMORY_FILE, Memory
from kernelwright.search.llm.results import WRITTEN_FILE, best_result, remember
from kernelwright.search.llm.settings import Prepared
from kernelwright.search.llm.strategies import STRATEGIES
from kernelwright.search.llm.wins import Wins
from kernelwright.search.llm.writer import Writer


def search(job: Job, prepared: Prepared, start: tuple[str, Report], progress: Progress) -> Report:
    """However it ends, the job's folder is left with the best that has been verified."""
    progress("Looking at the task")
    run = _Run(job, prepared, start, progress)
    try:
        run.engine.run()
        report = run.publish(progress)
    except BaseException:
        run.publish(None)
        raise
    failure, ledger = run.engine.failure, run.writer and run.writer.client.ledger
    if failure and failure.kind == "refused" and ledger and not ledger.output_tokens:
        remedy = f"Check --llm, --llm-url and the key. The result without a model is in {job.out}."
        raise UsageError(f"The server refused {prepared.settings.llm}: {failure}", remedy)
    return report


class _Run:
    def __init__(self, job: Job, prepared: Prepared, start: tuple[str, Report], progress: Progress) -> None:
        self.job, self.prepared, self.settings = job, prepared, prepared.settings
        given = self.settings.start
        identity = (self.settings.llm, self.settings.strategy, self.settings.llm_options, prepared.prompts.digest)
        self.evaluator = evaluator = CandidateEvaluator(
            job, prepared.language, prepared.requires_language, (identity, given and given.source)
        )
        if self.settings.reference:
            ops = f"# It runs these ATen ops: {', '.join(evaluator.facts.ops)}"
            evaluator.facts = evaluator.facts.with_(reference=f"{self.settings.reference}\n\n{ops}")
        evaluator.start_from(*start, as_parent=not given and not STRATEGIES[self.settings.strategy].independent)
        if given and not prepared.is_port and not evaluator.find_duplicate(code := assembly.pasteable(given)):
            evaluator.add(code, "user")
        deadline = evaluator.began + job.budget_s
        self.writer = self._writer(prepared.model, deadline) if prepared.model else None
        self.engine = Engine(evaluator, self.writer, self.settings, deadline, progress)

    def _writer(self, model: Model, deadline: float) -> Writer:
        evaluator, settings = self.evaluator, self.settings

        def keep(exchange: Exchange) -> None:
            evaluator.store.append_exchange(exchange.with_(elapsed_s=evaluator.elapsed_s))

        ledger = Ledger(model.price, settings.max_tokens, settings.max_cost, evaluator.exchanges)
        client = Client(model, self.prepared.prompts, ledger, evaluator.search, deadline, keep)
        folder = ensure_writable(settings.comparison / settings.strategy) if settings.comparison else cache_folder()
        memory = Memory(
            folder / MEMORY_FILE, self.job.task.digest, evaluator.language.name, evaluator.facts, model.endpoint.server
        )
        self.wins = Wins(folder / MEMORY_FILE, self.job.task.digest, evaluator.facts.device_type, model.endpoint.server)
        evaluator.offers = [] if STRATEGIES[settings.strategy].independent else self.wins.offers(evaluator.steps)
        for offer in evaluator.offers:
            if offer.is_ready and not evaluator.find_duplicate(offer.code):
                evaluator.add(offer.code, "memory")
        original = assembly.written_part(settings.start.source) if settings.start and self.prepared.is_port else ""
        return Writer(evaluator, client, STRATEGIES[settings.strategy], memory, abridged(original), settings.precheck)

    def publish(self, progress: Progress | None) -> Report:
        """With no `progress`, the search was interrupted."""
        evaluator = self.evaluator
        source, report, winner = best_result(evaluator, self.settings.llm or "", progress)
        given = next((evaluator.feedback(each) for each in evaluator.tree if each.origin == "user"), "")
        report = report.with_(interrupted=progress is None, given=given)
        if self.writer and evaluator.start:
            report = report.with_(llm=self._use(self.writer, winner))
            if failure := self.engine.failure:
                report = report.with_(warnings=(*report.warnings, f"The model could not be asked: {failure}"))
            self.writer.memory.keep(self.writer.memory.compiled(evaluator.start[1]))
            remember(self.wins, evaluator, winner if progress else None, report)
            if best := winner if report.llm and report.llm.won else evaluator.tree.best_written():
                write_atomically(self.job.out / WRITTEN_FILE, best.source)
                if best.verdict and best.score > 1:
                    self.writer.memory.keep([self.writer.memory.precedent(best.code, best.verdict)])
        self.job.publish(source, report, final=progress is not None)
        return report

    def _use(self, writer: Writer, winner: Attempt | None) -> ModelUse:
        tree, ledger = self.evaluator.tree, writer.client.ledger
        judged = [each for each in map(tree.resolved, tree.written) if each.verdict]
        right, best = sum(each.accepted for each in judged), tree.best_written()
        counts = sample_counts(len(judged)) if writer.strategy.independent else []
        return ModelUse(
            model=writer.client.model.endpoint.model,
            strategy=self.settings.strategy,
            language=self.evaluator.language.name,
            stopped=self.engine.stopped or "interrupted",
            problem=str(self.engine.failure) if self.engine.failure else None,
            trials=len(tree.written),
            accepted=sum(each.accepted for each in tree.written),
            duplicates=sum(each.duplicate_of is not None for each in tree.written),
            best_speedup=best.score if best else None,
            won=bool(winner and tree.untuned(winner).origin == "model"),
            pass_at_k={str(k): pass_at(k, len(judged), right) for k in counts},
            requests=ledger.requests,
            input_tokens=ledger.input_tokens,
            output_tokens=ledger.output_tokens,
            cached_tokens=ledger.cached_tokens,
            estimated=ledger.estimated,
            cost_usd=ledger.cost_usd,
            seconds=self.evaluator.elapsed_s,
        )
