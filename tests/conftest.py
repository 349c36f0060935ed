import os
import signal
import textwrap

import pytest
import system_packages

from kernelwright.toolchain import sandbox
from kernelwright.toolchain.device import local_gpus
from kernelwright.toolchain.forkserver import settle_vector_math

WITHOUT_COMPILER = {"packaging", "reports", "store", "tasks", "toolchain"}
"""The folders whose tests build no C++."""


def pytest_configure(config):
    config.pluginmanager.register(system_packages)
    # A shell's background job ignores Ctrl-C, and so would the commands that tests interrupt.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # TRL and datasets report their use over the network, unless this is set before they are imported.
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_UPDATE_DOWNLOAD_COUNTS="0")
    if sandbox.isolation() is None:  # the tests' models and clients are scripted
        os.environ[sandbox.WAIVER_VARIABLE] = "1"
    settle_vector_math()  # many tests take eager's answer in this process as right


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name not in WITHOUT_COMPILER:
            item.add_marker(pytest.mark.needs("g++"))
    needing_gpu = [item for item in items if item.get_closest_marker("gpu")]
    if needing_gpu and not local_gpus():
        for item in needing_gpu:
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's cache, unless they chose one for them."""
    with pytest.MonkeyPatch.context() as patch:
        if "KERNELWRIGHT_CACHE" not in os.environ:
            patch.setenv("KERNELWRIGHT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def write(tmp_path):
    """write("folder/name.py", text) saves dedented text under tmp_path and returns the path."""

    def write_file(name, text):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        return path

    return write_file
