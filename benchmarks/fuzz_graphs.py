"""Random graphs of ops against eager PyTorch: values, dtypes, strides, aliasing, errors and gradients."""

import sys
from pathlib import Path

from seeded_cases import main

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from random_graphs import run_case

if __name__ == "__main__":
    sys.exit(main(run_case, __doc__))
