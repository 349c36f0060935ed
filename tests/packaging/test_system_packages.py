"""What becomes of a test whose system package is missing."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

TESTS = """
    import pytest

    @pytest.mark.needs("pocl-opencl-icd")
    def test_with(): ...

    def test_without(): ...
"""


@pytest.mark.parametrize(
    ("ci", "status", "words"),
    [("", 0, "1 skipped for want of the system package pocl-opencl-icd"), ("true", 1, "package pocl-opencl-icd")],
)
def test_it_is_skipped_by_name_and_fails_in_ci(write, tmp_path, ci, status, words):
    settings = {"CI": ci, "OCL_ICD_VENDORS": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    environment = os.environ | settings | {"PYTHONPATH": str(Path(__file__).parents[1])}
    command = [sys.executable, "-m", "pytest", "-p", "system_packages", write("test_two.py", TESTS)]
    run = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert run.returncode == status and words in run.stdout and "1 passed" in run.stdout, run.stdout + run.stderr
