"""Imports from folders that a confined process cannot list, though it may read some of their files."""

import os
import sys
from contextlib import suppress
from importlib import machinery, util


class _Finder:
    """Tries each name that a module's file may have."""

    def __init__(self, folder: str) -> None:
        try:
            os.scandir(folder).close()
        except PermissionError:
            self._folder = folder
            return
        except OSError:
            pass
        raise ImportError("Python's own finders serve this path")

    def find_spec(self, name: str, target: object = None) -> machinery.ModuleSpec | None:
        stem = os.path.join(self._folder, name.rpartition(".")[2])
        for file in (base + suffix for base in (f"{stem}/__init__", stem) for suffix in machinery.all_suffixes()):
            with suppress(OSError), open(file, "rb"):
                return util.spec_from_file_location(name, file)
        if not os.path.isdir(stem):
            return None
        namespace = machinery.ModuleSpec(name, None, is_package=True)
        namespace.submodule_search_locations = [stem]
        return namespace


def install() -> None:
    sys.path_hooks.insert(0, _Finder)
    for folder in list(sys.path_importer_cache):
        with suppress(ImportError):
            sys.path_importer_cache[folder] = _Finder(folder)
