"""Puts results for regions into the file of the whole model."""

from collections.abc import Mapping

from kernelwright.compiler.snippets import python_helpers

FILE_MODEL = """class ModelNew(ModelNew):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        _replace_regions(self, _REGIONS)"""
LIVE_MODEL = """_WithoutRegions = ModelNew


def ModelNew(original):
    return _replace_regions(_WithoutRegions(original), _REGIONS)"""


def spliced(source: str, written: Mapping[tuple[str, ...], str], live: bool) -> str:
    """`written` has the file of a live module's result, by the paths of the submodules that it replaces."""
    quoted = {paths: text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'") for paths, text in written.items()}
    rows = "".join(
        f"    {paths!r}: _load_region({at}, '''\\\n{text}'''),\n" for at, (paths, text) in enumerate(quoted.items())
    )
    text = f"_REGIONS = {{\n{rows}}}\n\n\n{LIVE_MODEL if live else FILE_MODEL}\n"
    helpers = python_helpers(__package__, "runtime.py", "_load_region, _replace_regions")
    return f"{source}\n\n# ---- Regions with written kernels {'-' * 72}\n\n{helpers}\n\n\n{text}"
