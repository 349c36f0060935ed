"""Prompts are Jinja templates. A file of the same name in the user's folder takes the place of ours."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from kernelwright.core.errors import UsageError
from kernelwright.core.files import ensure_writable, write_atomically
from kernelwright.core.record import digest_of

TEMPLATES = Path(__file__).with_name("templates")
MOST_DETAIL = 2
"""Templates leave things out as `detail` falls to 0, for a model whose context window is too small."""
STABLE_PARTS = ("task", "context")
"""What a prompt has up to the end of each of these recurs in many others."""


def _shipped() -> dict[str, str]:
    return {path.name: path.read_text("utf-8") for path in sorted(TEMPLATES.glob("*.md"))}


def copy_templates(folder: Path) -> list[Path]:
    """Write each template that `folder` does not have yet."""
    ensure_writable(folder)
    missing = {folder / name: text for name, text in _shipped().items() if not (folder / name).exists()}
    for path, text in missing.items():
        write_atomically(path, text)
    return list(missing)


class Prompts:
    def __init__(self, folder: Path | None = None) -> None:
        texts = _shipped()
        if folder:
            texts |= _overrides(folder, list(texts))
        self.digest = digest_of(texts)
        self._environment = SandboxedEnvironment(
            loader=jinja2.DictLoader(texts), undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
        )
        for name in texts:
            try:
                self._environment.get_template(name)
            except jinja2.TemplateSyntaxError as error:
                raise UsageError(f"The prompt {name}, line {error.lineno}: {error.message}", "Mend it.") from None

    def render(self, name: str, facts: Mapping[str, Any], detail: int = MOST_DETAIL) -> str:
        try:
            return self._environment.get_template(f"{name}.md").render(facts, detail=detail).strip()
        except (jinja2.TemplateError, TypeError, ArithmeticError, RecursionError) as error:
            remedy = "Mend it, or remove it from the --prompts folder."
            raise UsageError(f"The prompt {name}.md cannot be filled in: {error}", remedy) from None

    def parts(self, name: str, facts: Mapping[str, Any], detail: int) -> tuple[str, ...]:
        """The prompt, cut after each prefix that is worth caching."""
        prompt, cuts = self.render(name, facts, detail), {0}
        for part in STABLE_PARTS:
            with suppress(UsageError, ValueError):  # this prompt does not include it
                text = self.render(part, facts, detail)
                cuts.add(prompt.index(text) + len(text))
        return tuple(prompt[start:end] for start, end in pairwise(sorted(cuts | {len(prompt)}))) or ("",)

    def chat(self, name: str, facts: Mapping[str, Any]) -> list[dict[str, str]]:
        """The system message and this prompt, as chat templates take them."""
        system, user = self.render("system", facts), self.render(name, facts)
        return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _overrides(folder: Path, names: list[str]) -> dict[str, str]:
    try:
        texts = {path.name: path.read_text("utf-8-sig") for path in folder.iterdir() if path.suffix == ".md"}
    except (OSError, UnicodeError) as error:
        raise UsageError(f"Cannot read the prompts in {folder}: {error}", "Name a folder of UTF-8 files.") from None
    if not texts.keys() & set(names):
        raise UsageError(f"{folder} holds no prompt", f"Run `kernelwright prompts {folder}` to start from ours.")
    return texts
