"""Prints, for `--only`, the shape of each Atrex-Bench operator that moves the median number of bytes.

python benchmarks/atrex_shapes.py PATH/TO/atrex-bench
"""

import json
import statistics
import sys
from pathlib import Path


def median_shape(path: Path) -> str:
    shapes = json.loads(path.read_text(encoding="utf-8"))["shapes"]
    known = json.loads(path.with_name("shapes.json").read_text(encoding="utf-8"))
    moved = {at: shapes[at]["semantic_Q_read_bytes"] + shapes[at]["semantic_Q_write_bytes"] for at in known}
    order = sorted(known, key=moved.__getitem__)
    return f"{path.parent.name}/{order[statistics.median_low(range(len(order)))]}"


if __name__ == "__main__":
    print(",".join(map(median_shape, sorted(Path(sys.argv[1]).glob("data/*/roofline.json")))))
