"""The files that confined code may read: Python and its packages, toolchains and drivers, and what a caller adds."""

import glob
import json
import os
import shlex
import shutil
import site
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import machinery, metadata, util
from pathlib import Path
from typing import Any

from kernelwright.core.errors import UsageError
from kernelwright.core.files import cache_folder

PREFIX_FOLDERS = (
    *("bin", "sbin", "lib", "lib32", "lib64", "libexec", "include", "targets", "nvvm", "compiler_compat"),
    *("*-linux-gnu", "etc/OpenCL", "share/locale", "share/nvidia", "share/pocl", "share/zoneinfo"),
    *("etc/vulkan", "share/vulkan", "opt/compiler"),  # the last has the headers of DPC++
    *("share/file", "share/misc"),  # for `file`, whose answer is in the keys of Triton's cache
)
"""Where software lies under a prefix. The prefix itself may be a project's folder, and /usr/src holds programs."""
SYSTEM = (
    *(f"{prefix}/{folder}" for prefix in ("", "/usr", "/usr/local") for folder in PREFIX_FOLDERS),
    *("/usr/local/cuda*", "/usr/local/nvidia", "/opt/cuda", "/opt/nvidia", "/opt/intel", "/opt/rh", "/nix/store"),
    *("/run/nvidia/driver/usr", "/etc/ld.so.*", "/etc/localtime", "/etc/os-release", "/etc/python3*", "/etc/nvidia"),
    *("/etc/ssl/openssl.cnf", "/etc/mime.types", "/etc/magic", "/etc/clang", "/dev/random", "/dev/urandom"),
    *("/sys/bus", "/sys/class", "/sys/dev", "/sys/devices", "/sys/fs/cgroup", "/sys/kernel/mm", "/sys/module"),
)
TOOLS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "as", "ld", "ninja", "nvcc", "icpx", "ncu", "compute-sanitizer")
TOOL_VARIABLES = ("CC", "CXX", "SYCL_CXX", "TRITON_PTXAS_PATH", "TRITON_CUOBJDUMP_PATH", "TRITON_NVDISASM_PATH")
PREFIX_VARIABLES = ("CUDA_HOME", "CUDA_PATH", "CONDA_PREFIX")
SEARCH_VARIABLES = ("LD_LIBRARY_PATH", "LIBRARY_PATH", "CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH")
NAMESPACE_DEPTH = 3
"""How deep to look for code in folders that have no `__init__.py`."""
_MODULES = tuple(machinery.all_suffixes())


@dataclass(frozen=True)
class Readable:
    trees: frozenset[str]
    """Files, and folders with all that they hold."""
    caches: frozenset[str]
    """Folders that cannot be listed. Their files are named by hashes, so only one who has the source finds them."""
    listed: frozenset[str]
    """Folders in which only the names can be read."""

    def with_(self, paths: Iterable[str]) -> "Readable":
        return Readable(self.trees | set(map(os.path.realpath, paths)), self.caches, self.listed)

    def with_read(self, paths: Iterable[str]) -> "Readable":
        """With files that some code has read and folders that it has listed. Equal to this if none is new."""
        new = {path for path in map(os.path.realpath, paths) if not self._covers(Path(path))}
        folders = set(filter(os.path.isdir, new))
        return Readable(self.trees | (new - folders), self.caches, self.listed | folders)

    def _covers(self, path: Path) -> bool:
        return any(each in self.trees or each in self.caches for each in map(str, (path, *path.parents)))

    def without(self, folders: Sequence[str]) -> "Readable":
        hidden = {Path(os.path.realpath(folder)) for folder in folders}
        trees = frozenset(str(path) for tree in self.trees for path in _all_but(Path(tree), hidden))
        return Readable(trees, self.caches, self.listed)


in_force: Readable | None = None
"""In a confined process, and in the workers that it starts."""


def software() -> Readable:
    """For this process's Python, working folder and environment."""
    if in_force is not None:
        return in_force
    roots = [root for root in _import_roots() if not _is_site(root)]
    trees: list[str | Path] = [
        *_matches("", SYSTEM),
        *_python(),
        *_toolchains(),
        *(path for root in roots for path in _code_in(root)),
    ]
    trees += [path for package in _editable_packages() for path in _without_dotfiles(package)]
    caches: list[str | Path] = [cache_folder("cpp"), cache_folder("cuda"), triton_cache_folder()]
    listed = [root for root in roots if not Path.home().is_relative_to(root)]
    found = Readable(*(frozenset(map(os.path.realpath, paths)) for paths in (trees, caches, listed)))
    return found.without([str(cache_folder())])


def paths_from(given: Any) -> tuple[str, ...]:
    """The absolute form of a user's path, or of several."""
    names = given if isinstance(given, list | tuple | set) else [] if given is None else [given]
    for name in names:
        if not isinstance(name, str | os.PathLike) or not os.path.exists(os.path.expanduser(name)):
            raise UsageError(
                f"Cannot allow reading {str(name)!r}: there is no such file or folder", "Correct the path."
            )
    return tuple(os.path.abspath(os.path.expanduser(name)) for name in names)


def triton_cache_folder() -> str:
    home = os.environ.get("TRITON_HOME") or Path.home()
    return os.path.abspath(os.environ.get("TRITON_CACHE_DIR") or os.path.join(home, ".triton", "cache"))


def _matches(folder: str | Path, patterns: Iterable[str]) -> list[str]:
    return [path for pattern in patterns for path in glob.glob(os.path.join(glob.escape(str(folder)), pattern))]


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError:
        return []


def _is_personal(folder: str | Path) -> bool:
    """Whether it is, or holds, the home or the working folder."""
    return any(each.resolve().is_relative_to(os.path.realpath(folder)) for each in (Path.home(), Path.cwd()))


def _is_site(folder: str) -> bool:
    return os.path.basename(os.path.normpath(folder)) in ("site-packages", "dist-packages")


def _python() -> Iterator[str]:
    yield from (sys.executable, str(Path(__file__).parents[1]), os.path.dirname(os.__file__))
    for prefix in {sys.prefix, sys.exec_prefix, sys.base_prefix, sys.base_exec_prefix}:
        yield from _matches(prefix, (*PREFIX_FOLDERS, "pyvenv.cfg"))
    for entry in sys.path:
        if _is_site(entry) or os.path.isfile(entry):
            yield entry
            yield from (each.path for each in _entries(entry) if each.is_symlink())  # uv can link to its cache


def _import_roots() -> set[str]:
    """The folders of sys.path that packages are installed in. A script's or a notebook's folder is not among them."""
    named = [*os.environ.get("PYTHONPATH", "").split(os.pathsep), str(Path(__file__).parents[2])]
    for folder in (*site.getsitepackages(), site.getusersitepackages()):
        for file in _matches(folder, ["*.pth"]):
            with suppress(OSError, ValueError):
                named += [os.path.join(folder, line.strip()) for line in Path(file).read_text().splitlines()]
    real = {os.path.realpath(name) for name in named if name}
    entries = {os.path.realpath(entry) for entry in sys.path}
    return {entry for entry in entries if os.path.isdir(entry) and (entry in real or _matches(entry, ["*.dist-info"]))}


def _code_in(root: str) -> Iterator[str]:
    """What can be imported from a folder that may be a project's. Where the user works, only its packages."""
    is_personal, is_target = _is_personal(root), bool(_matches(root, ["*.dist-info"]))
    for entry in _entries(root):
        if entry.name.startswith("."):
            continue
        if not entry.is_dir():
            yield from [entry.path] * (entry.name.endswith(_MODULES) and not is_personal)
        elif entry.name.endswith((".dist-info", ".egg-info", ".libs")) or (is_target and not is_personal):
            yield entry.path
        elif entry.name.isidentifier():
            yield from _code_under(entry.path, 0 if is_personal else NAMESPACE_DEPTH)


def _code_under(folder: str, depth: int) -> Iterator[str]:
    if os.path.isfile(os.path.join(folder, "__init__.py")):
        yield from _without_dotfiles(folder)
        return
    for entry in _entries(folder) if depth else ():
        if entry.is_dir(follow_symlinks=False) and entry.name.isidentifier():
            yield from _code_under(entry.path, depth - 1)
        elif entry.name.endswith(_MODULES):
            yield entry.path


def _without_dotfiles(path: str) -> list[str]:
    entries = _entries(path)
    shown = [entry for entry in entries if not entry.name.startswith(".")]
    parts = [_without_dotfiles(each.path) if each.is_dir(follow_symlinks=False) else [each.path] for each in shown]
    is_clean = parts == [[entry.path] for entry in entries]
    return [path] if is_clean else [each for part in parts for each in part if not os.path.islink(each)]


def _editable_packages() -> Iterator[str]:
    """Those that an import hook finds, with no folder on sys.path."""
    for record in (file for entry in sys.path for file in _matches(entry, ["*.dist-info/direct_url.json"])):
        with suppress(OSError, ValueError, KeyError, ImportError):
            if json.loads(Path(record).read_bytes())["dir_info"]["editable"]:
                installed = metadata.PathDistribution(Path(record).parent)
                names = (installed.read_text("top_level.txt") or installed.name.replace("-", "_")).split()
                for spec in filter(None, map(util.find_spec, names)):
                    yield from spec.submodule_search_locations or filter(None, [spec.origin])


def _toolchains() -> Iterator[str]:
    named = [word for name in TOOL_VARIABLES for word in shlex.split(os.environ.get(name, ""))]
    prefixes = {prefix for name in PREFIX_VARIABLES if (prefix := os.environ.get(name))}
    for program in filter(None, map(shutil.which, (*TOOLS, *named))):
        yield (real := os.path.realpath(program))
        place = Path(real).parent
        if place.name == "bin":
            prefixes.add(str(place.parent))
        elif place.name.startswith(("nsight-compute", "compute-sanitizer")):
            yield str(place)
    for prefix in prefixes:
        if _is_personal(prefix):
            yield from _matches(prefix, ("lib*/gcc", "lib*/clang", "lib*/*.so*", "include"))
        else:
            yield from _matches(prefix, (*PREFIX_FOLDERS, "extras", "nsight-compute*", "compute-sanitizer"))
    folders = [folder for name in SEARCH_VARIABLES for folder in os.environ.get(name, "").split(os.pathsep)]
    for file in _matches("/etc", ("ld.so.conf", "ld.so.conf.d/*.conf", "OpenCL/vendors/*.icd")):
        with suppress(OSError, ValueError):
            folders += Path(file).read_text().splitlines()
    folders += [os.environ.get("OCL_ICD_VENDORS", ""), *os.environ.get("LD_PRELOAD", "").replace(":", " ").split()]
    for folder in filter(os.path.isabs, folders):
        yield from _matches(folder, ("*.so*", "*.h", "*.hpp", "*.cuh")) if _is_personal(folder) else [folder]
        yield from _matches(folder, ("libcuda*", "libnv*"))  # a driver's files may be links that lead out


def _all_but(root: Path, hidden: set[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a folder is hidden by allowing all that lies beside it and its parents."""
    if root in hidden:
        return
    if not any(folder.is_relative_to(root) for folder in hidden):
        yield root
        return
    for entry in _entries(root):
        if not entry.is_symlink():  # its target is judged where it lies
            yield from _all_but(Path(entry.path), hidden)
