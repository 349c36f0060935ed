"""Every stage of a plan as a text file, with the reasons for its choices."""

from collections.abc import Iterator
from pathlib import Path

from kernelwright.compiler.ir.contractions import Contraction
from kernelwright.compiler.ir.program import Program
from kernelwright.compiler.ir.text import buffer_namer, graph_text, program_text
from kernelwright.compiler.pipeline import Plan
from kernelwright.compiler.templates.base import PROPOSERS
from kernelwright.compiler.templates.selection import candidates_for


def dump(plan: Plan, folder: Path) -> None:
    """Each file is written as soon as its stage is done, so those before a crash are there."""
    folder.mkdir(parents=True, exist_ok=True)
    for old in folder.glob("[0-9]-*.txt"):
        old.unlink()
    for name, text in _stages(plan):
        (folder / f"{name.replace(' ', '-')}.txt").write_text(text + "\n", encoding="utf-8")


def _stages(plan: Plan) -> Iterator[tuple[str, str]]:
    def joined(texts: list[str]) -> str:
        titles = (f"{each.path or 'the model'}{', backward' if each.is_backward else ''}" for each in plan.regions)
        return "\n\n".join(f"# {title}\n{text}" for title, text in zip(titles, texts, strict=True))

    yield "0 traced", joined([str(each.traced) for each in plan.regions])
    yield "1 lowered", joined([graph_text(each.graph) for each in plan.regions])
    reasons = (
        [f"{x.of.name}: {'ran' if x.applied else x.skipped or 'it found nothing to change'}" for x in region]
        for region in plan.outcomes
    )
    yield "2 passes", joined(list(map("\n".join, reasons)))
    before = [graph_text(each.graph) for each in plan.regions]
    for at, outcomes in enumerate(zip(*plan.outcomes, strict=True)):
        if any(x.applied for x in outcomes) and (after := [graph_text(x.graph) for x in outcomes]) != before:
            yield f"2 passes {at:02} {outcomes[0].of.name}", joined(before := after)
    yield "3 templates", "\n".join(line for node in plan.contractions.values() for line in _choice(plan, node))
    yield "4 expanded", joined(list(map(graph_text, plan.graphs)))
    fusions, programs = zip(*map(_fused, plan.programs), strict=True) if plan.programs else ((), ())
    yield "5 fusion", f"Choices: {plan.describe()}\n\n{joined(list(fusions))}"
    yield "6 program", joined(list(programs))


def _choice(plan: Plan, node: Contraction) -> Iterator[str]:
    target, kept = plan.backend.target, plan.candidates[node.signature]
    yield f"{type(node).__name__} {node.signature}"
    for each in candidates_for(node, target):
        if kept.get(each.family) != each:
            verdict = "not measured in a model with many shapes" if each.pays else "cannot be the fastest at this size"
        else:
            verdict = "chosen" if each.family == plan.families[node.signature] else "a candidate"
        yield f"    {each.family} ({each.algorithm}): {verdict}"
    offering = {each.proposer for each in candidates_for(node, target)}
    for kinds, propose in PROPOSERS:
        if isinstance(node, kinds) and propose not in offering:
            template, condition = propose.__module__.split(".")[-2], str(propose.__doc__).partition("\n")[0]
            yield f"    {template}/{propose.__name__}: refused. {condition}"


def _fused(program: Program) -> tuple[str, str]:
    """What became of each value that had a kernel of its own; and the program."""
    text, used = program_text(program, name := buffer_namer()), program.last_uses()
    lines = [
        f"{name(each)} is stored: {why}" if each in used else f"{name(each)} was fused into the kernel that reads it"
        for each, why in program.stored.items()
    ]
    return "\n".join([*lines, *(f"Not fused: {each}" for each in dict.fromkeys(program.refusals))]), text
