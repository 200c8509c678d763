"""Seeded random programs and calls, with every buffer against a guard page.

    python tests/support/stress.py [KIND ...] [--cases 40000] [--first 0]

A stray access ends the process, and the last line printed names the program's seed.
"""

import argparse
import faulthandler
import os
import pkgutil
import tempfile
from collections import Counter

# Each compiles the program of one seed, and makes many calls of it: how many, by default.
KINDS = {
    "specs": ("stress_specs:run_spec", 400),
    "bfloat16": ("stress_specs:run_bfloat16_products", 50),
    "axes": ("stress_steps:run_step", 600),
    "scan": ("stress_torch:run_scan", 40),
    "enable": ("stress_torch:run_stock_layer", 200),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("kinds", nargs="*", help=f"of {', '.join(KINDS)}; by default all")
    parser.add_argument("--cases", type=int, default=40_000, help="of each kind")
    parser.add_argument("--first", type=int, default=0, help="the first program's seed")
    parser.add_argument("--per-program", type=int)
    arguments = parser.parse_args()
    faulthandler.enable()
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("RECURRA_CACHE_DIR", folder)
        for kind in arguments.kinds or KINDS:
            run, counts = pkgutil.resolve_name(KINDS[kind][0]), Counter()
            each = arguments.per_program or KINDS[kind][1]
            for seed, start in enumerate(range(0, arguments.cases, each), arguments.first):
                run(seed, min(each, arguments.cases - start), counts)
            totals = ", ".join(f"{count:,} {name}" for name, count in counts.most_common())
            print(f"{kind}: {totals} and no fault", flush=True)


if __name__ == "__main__":
    main()
