"""Carries out a move: fills in the prompts, asks the model, and stores the candidate that comes back."""

import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from kernelwright.core.attempts import Attempt, Precedent
from kernelwright.core.record import Progress
from kernelwright.llm import replies
from kernelwright.llm.budget import OutOfBudget
from kernelwright.llm.client import Client, ModelUnavailable
from kernelwright.search.llm import feedback
from kernelwright.search.llm.abridging import abridged, restored
from kernelwright.search.llm.candidate_evaluator import CandidateEvaluator, unbuilt
from kernelwright.search.llm.memory import Memory
from kernelwright.search.llm.strategies import Move, Strategy

GUIDANCE_PERIOD = 6
"""Judged trials between revisions of the guidance."""
LONGEST_ADVICE = 2000
TRIED_SHOWN = 5


class Writer:
    """Thread-safe."""

    def __init__(
        self,
        evaluator: CandidateEvaluator,
        client: Client,
        strategy: Strategy,
        memory: Memory,
        original: str,
        precheck: bool,
    ) -> None:
        """`original` is a kernel to port."""
        self.evaluator, self.client, self.strategy, self.memory = evaluator, client, strategy, memory
        self._brief, self._precheck = evaluator.brief() | {"original": original}, precheck
        self._compiled = memory.compiled(evaluator.start[1]) if evaluator.start else []
        self._nearest = [each for each in memory.nearest() if each.code not in {own.code for own in self._compiled}]
        revisions = [each.reply for each in evaluator.exchanges if each.purpose == "guidance" and each.reply]
        self._guidance, self._revisions = (revisions or [""])[-1][:LONGEST_ADVICE], len(revisions)
        self._revising = threading.Lock()

    def write(self, move: Move, number: int, progress: Progress) -> Attempt:
        """Raises OutOfBudget or ModelUnavailable."""
        if self.strategy.guided:
            self._revise_guidance()
        facts, optimisation, parent = self._facts(move), "", move.parent
        if move.kind == "judge" and parent:
            facts["profile"] = self.evaluator.profile(parent, progress) if parent.accepted else ""
            facts["advice"] = self.client.ask("judge", facts, number).reply[:LONGEST_ADVICE]
        elif move.kind == "plan" and parent:
            menu = self.memory.menu(each.optimisation for each in self.evaluator.tree.children(parent))
            plan = self.client.ask("plan", facts | {"menu": menu}, number).reply[:LONGEST_ADVICE]
            optimisation = replies.choice_in(plan, [each.name for each in menu])
            facts["advice"] = plan or f"{menu[0].name}: {menu[0].meaning}"
        exchange = self.client.ask("improve" if move.kind in ("judge", "plan") else move.kind, facts, number)
        fields: dict[str, Any] = {
            "move": move.kind,
            "parents": [each.number for each in (parent, *move.relatives) if each],
            "optimisation": optimisation,
            "plan": facts["advice"] or move.direction,
        }
        base = parent.code if parent else ""
        if exchange.refusal:
            verdict = unbuilt(f"The model refused: {exchange.refusal}")
            return self.evaluator.add("", "model", number, verdict=verdict, **fields)
        try:
            code = restored(replies.candidate_in(exchange.reply, base, exchange.cut_off, may_patch=True), base)
        except replies.NoCode as lack:
            return self.evaluator.add("", "model", number, verdict=unbuilt(str(lack)), **fields)
        return self._prechecked(self.evaluator.add(code, "model", number, **fields))

    def _facts(self, move: Move) -> dict[str, Any]:
        tree, parent = self.evaluator.tree, move.parent
        facts = self._brief | {"direction": move.direction, "relatives": list(map(self._shown, move.relatives))}
        if parent:
            facts["parent"] = self._shown(parent)
        if self.strategy.independent:
            return facts | {"standing": "", "steps": "", "offers": ()}
        failed = [each for each in tree.children(parent) if not each.pending and not tree.paid(each)] if parent else []
        return facts | {
            "precedents": self._precedents([each for each in (parent, *move.relatives) if each]),
            "guidance": self._guidance,
            "tried": [feedback.outcome(each, tree) for each in failed[-TRIED_SHOWN:]],
            "mishap": self._mishap(),
        }

    def _shown(self, attempt: Attempt) -> dict[str, Any]:
        code = abridged(attempt.code).rstrip()
        return {"code": code, "score": attempt.score, "feedback": self.evaluator.feedback(attempt)}

    def _precedents(self, shown: Sequence[Attempt]) -> list[Precedent]:
        compiled = [] if any(each.origin == "compiler" for each in shown) else self._compiled
        return [each for each in (*compiled, *self._nearest) if each.code not in {other.code for other in shown}]

    def _mishap(self) -> str:
        """What was wrong with the latest reply, if it left nothing to judge."""
        for latest in self.evaluator.tree.written[-1:]:
            if latest.duplicate_of is not None:
                return "It was the same code as an earlier candidate."
            if not latest.code and latest.verdict:
                return latest.verdict.reason
        return ""

    def _revise_guidance(self) -> None:
        tree = self.evaluator.tree
        judged = [each for each in tree.written if not each.pending]
        with self._revising:
            if len(judged) // GUIDANCE_PERIOD <= self._revisions:
                return
            self._revisions = len(judged) // GUIDANCE_PERIOD
        latest = judged[-GUIDANCE_PERIOD:]
        history = [{"outcome": feedback.outcome(each, tree), "change": feedback.change(each, tree)} for each in latest]
        with suppress(ModelUnavailable):  # the request for code will tell if the model has gone
            reply = self.client.ask("guidance", self._brief | {"guidance": self._guidance, "history": history}).reply
            self._guidance = reply[:LONGEST_ADVICE] or self._guidance

    def _prechecked(self, attempt: Attempt) -> Attempt:
        """With the model's guess at its chances, which is worth asking for only if there is a queue."""
        if self._precheck and attempt.pending and sum(each.pending for each in self.evaluator.tree) > 1:
            with suppress(OutOfBudget, ModelUnavailable):
                guess = self.client.ask("precheck", self._brief | self._shown(attempt), attempt.number).reply
                return self.evaluator.update(attempt.with_(promise=replies.chance_in(guess)))
        return attempt
