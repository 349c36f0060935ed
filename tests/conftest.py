import gc
import os
import signal
import subprocess
import textwrap
import time
from contextlib import suppress
from importlib import resources

import pytest
import system_packages
import torch
from quick import QUICK

from kernelwright.core.record import digest_of
from kernelwright.toolchain import sandbox
from kernelwright.toolchain.device import local_gpus
from kernelwright.toolchain.forkserver import settle_vector_math

WITHOUT_COMPILER = {"packaging", "reports", "store", "tasks", "toolchain"}
"""The folders whose tests build no C++."""
IN_PROCESS = ("compiler/", "generation/", "models/test_architectures.py")
"""The tests that build and run kernels themselves, and need no referee."""
BUILDS_KEPT_S = 7 * 24 * 3600


def pytest_configure(config):
    gc.set_threshold(50_000, 20, 20)  # with the default, a tenth of the compiler's tests goes on collections
    config.pluginmanager.register(system_packages)
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # TRL and datasets report their use over the network, unless this is set before they are imported.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    if sandbox.isolation() is None:  # the tests' models and clients are scripted
        os.environ[sandbox.WAIVER_VARIABLE] = "1"
    if not torch.cuda.is_available():  # Triton reads this as it is imported, which any test file may cause
        os.environ["TRITON_INTERPRET"] = "1"
    settle_vector_math()  # many tests take eager's answer in this process as right


def is_among(node, beginnings):
    return node.nodeid.removeprefix("tests/").startswith(beginnings)


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    # Each of two processes starts on one half. So only one needs a fork server, and none waits for the other's timing.
    items.sort(key=lambda item: is_among(item, IN_PROCESS))
    for item in items:
        if is_among(item, QUICK):
            item.add_marker(pytest.mark.quick)
        if item.path.parent.name not in WITHOUT_COMPILER:
            item.add_marker(pytest.mark.needs("g++"))
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not local_gpus():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache, unless they chose one for them. Gives whether they are kept out."""
    with pytest.MonkeyPatch.context() as patch:
        if is_private := "KERNELWRIGHT_CACHE" not in os.environ:
            patch.setenv("KERNELWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield is_private


@pytest.fixture(scope="session")
def cache_with_earlier_builds(pytestconfig, tmp_path_factory):
    """Holds nothing but the C++ that this toolchain has built lately. `--cache-clear` forgets that too.

    A build's name covers its source and the processor. The folder's name covers the rest.
    """
    version = subprocess.run(f"{os.environ.get('CXX', 'g++')} --version", shell=True, capture_output=True, check=False)
    builder = resources.files("kernelwright") / "compiler/codegen/cpp/runtime.py"
    root = pytestconfig.cache.mkdir("builds")
    for build in root.glob("*/*.so"):
        with suppress(FileNotFoundError):  # another process was quicker
            if build.stat().st_mtime < time.time() - BUILDS_KEPT_S:
                build.unlink()
    (builds := root / digest_of(version.stdout, builder.read_text())).mkdir(exist_ok=True)
    (cache := tmp_path_factory.mktemp("cache")).joinpath("cpp").symlink_to(builds)
    return cache


@pytest.fixture(scope="module", autouse=True)
def earlier_builds(request, private_cache):
    """The other tests get none, since they also check that a contained candidate can build its kernels."""
    with pytest.MonkeyPatch.context() as patch:
        if private_cache and is_among(request.node, IN_PROCESS) and hasattr(request.config, "cache"):
            patch.setenv("KERNELWRIGHT_CACHE", str(request.getfixturevalue("cache_with_earlier_builds")))
        yield


@pytest.fixture(autouse=True)
def gradients_stay_on():
    """Or later tests would fail, far from the cause."""
    yield
    was_on = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert was_on, "The test left gradients off"


@pytest.fixture
def write(tmp_path):
    """write("folder/name.py", text) saves dedented text under tmp_path and returns the path."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    return write_file
