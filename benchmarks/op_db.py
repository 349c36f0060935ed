"""Samples from PyTorch's op_db against eager PyTorch: values, dtypes, strides, aliasing and gradients."""

import sys
from pathlib import Path

from seeded_cases import main

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from op_samples import run_case

if __name__ == "__main__":
    sys.exit(main(run_case, __doc__))
