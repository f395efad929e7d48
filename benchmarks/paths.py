"""Time what users run, with the defaults, beside an earlier checkout. See docs/performance.md."""

import argparse
import multiprocessing
import sys
import tempfile
from importlib import import_module
from pathlib import Path

from .harness import duration, print_header, print_row
from .inputs import VIPER

#: Functions of `users`, and whether the first release can run them too.
CASES = {
    "viper": True,
    "market": True,
    "growth": True,
    "inner_features": True,
    "large_photos": True,
    "descriptors": True,
    "networks": False,
    "large_gallery": True,
    "grouping": False,
}
NEED_MARKET = ("market", "growth", "inner_features")


def figures(case, checkout, options):
    """Runs in a new process, so that it imports this checkout's library."""
    options.checkout = str(checkout or options.checkout)
    sys.path.insert(0, options.checkout)
    return getattr(import_module("benchmarks.users"), case)(options)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, help="default: all")
    parser.add_argument("--before", type=Path, help="a checkout of an earlier version")
    parser.add_argument("--viper", type=Path, default=VIPER)
    parser.add_argument("--market", type=Path, help="without it, its cases are skipped")
    parser.add_argument("--osnet", type=Path, default=VIPER.parent / "osnet_x0_25_msmt17.onnx")
    options = parser.parse_args()
    options.checkout = Path(__file__).resolve().parents[1]

    def run(case, checkout=None):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            return pool.apply(figures, (case, checkout and checkout.resolve(), options))

    print_header("work", "now", "before", "ratio")
    for case in options.cases or [c for c in CASES if options.market or c not in NEED_MARKET]:
        with tempfile.TemporaryDirectory() as scratch:
            options.scratch = Path(scratch)
            now = run(case)
            before = run(case, options.before) if options.before and CASES[case] else {}
        for name, value in now.items():
            pair = value, before.get(name, "")
            timed = all(isinstance(x, float) for x in pair)
            cells = (duration(x) if isinstance(x, float) else x for x in pair)
            print_row(name, *cells, f"{pair[1] / value:.2f}x" if timed else "")


if __name__ == "__main__":
    main()
