"""Puts results for regions into the file of the whole model."""

from collections.abc import Mapping

from kernelwright.compiler.api import python_helpers

FILE_MODEL = """class ModelNew(ModelNew):
    _runs_kernels = True

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        for path, faster in _REGIONS.items():
            self.set_submodule(path, faster(self.get_submodule(path)))"""
LIVE_MODEL = """_WithoutRegions = ModelNew


def ModelNew(original):
    return _rebound(_overlaid(_WithoutRegions(original), _REGIONS))"""


def spliced(source: str, written: Mapping[tuple[str, ...], str], live: bool) -> str:
    """`written` has the file of a live module's result, by the paths of the submodules that it replaces."""
    quoted = {paths: text.replace("\\", "\\\\").replace("'''", "\\'\\'\\'") for paths, text in written.items()}
    rows = "".join(
        f"    **dict.fromkeys({paths!r}, _load_region({at}, '''\\\n{text}''')),\n"
        for at, (paths, text) in enumerate(quoted.items())
    )
    text = f"_REGIONS = {{\n{rows}}}\n\n\n{LIVE_MODEL if live else FILE_MODEL}\n"
    helpers = python_helpers(__package__, "runtime.py", "_load_region")
    return f"{source}\n\n# ---- Regions with written kernels {'-' * 72}\n\n{helpers}\n\n\n{text}"
