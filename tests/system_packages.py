"""A pytest plugin: `@pytest.mark.needs("clang", "libomp-dev")` names packages of scripts/system-packages.

Without one of them the test is skipped, and the summary names the package. In CI it fails.
"""

import functools
import os
import subprocess
from collections import Counter
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[1] / "scripts" / "system-packages"
LACKS = "needs the system package "


@functools.cache
def is_installed(package):
    status = subprocess.run([SCRIPT, "has", package], check=False).returncode
    if status == 2:
        raise ValueError(f"{package} is not in {SCRIPT}")
    return status == 0


def lacks(package):
    """Ends the test, for want of a package that works."""
    if os.environ.get("CI"):
        pytest.fail(LACKS + package, pytrace=False)
    pytest.skip(LACKS + package)


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*packages): needs these packages of scripts/system-packages")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        for package in marker.args:
            if not is_installed(package):
                lacks(package)


def pytest_terminal_summary(terminalreporter):
    reasons = (report.longrepr[2] for report in terminalreporter.stats.get("skipped", ()))
    for package, count in Counter(reason.partition(LACKS)[2] for reason in reasons if LACKS in reason).items():
        terminalreporter.write_line(f"{count} skipped for want of the system package {package}", yellow=True)
