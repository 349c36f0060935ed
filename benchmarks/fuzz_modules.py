"""Random modules, changed at random between calls, against eager PyTorch: results, gradients and effects."""

import sys
from pathlib import Path

from seeded_cases import main

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from random_modules import run_case

if __name__ == "__main__":
    sys.exit(main(run_case, __doc__))
