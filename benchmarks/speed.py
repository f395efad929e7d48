"""Time every feature beside a peer, and print a table of ratios with peak memory."""

import argparse
from functools import cache
from importlib import import_module
from typing import NamedTuple

import numpy as np

from .harness import duration, measure, print_header, print_row
from .inputs import MARKET, MSMT


class Call(NamedTuple):
    """A function of `ours` or `peers`, imported only in the process that runs it."""

    module: str
    function: str
    arguments: tuple

    def __call__(self, device):
        return getattr(import_module(f"benchmarks.{self.module}"), self.function)(
            *self.arguments, device
        )


def ours(function, *arguments):
    return Call("ours", function, arguments)


def peer(function, *arguments):
    return Call("peers", function, arguments)


def equal(a, b):
    """Ties among neighbours may fall either way, so a rare entry may differ."""
    return "equal" if np.isclose(a, b, atol=1e-4).mean() > 0.999 else "DIFFERENT"


def alike(a, b):
    return f"cosine {(a * b).sum() / np.linalg.norm(a) / np.linalg.norm(b):.3f}"


def accuracy(a, b):
    return f"rank-1 {100 * a:.1f} against {100 * b:.1f}"


LOOP, SMALL = "OpenCV + scikit-image loop", (316, 316)
LEARNERS = ("metric-learn LMNN", "metric-learn ITML", "metric-learn NCA", "scikit-learn NCA")

# The work, our side, the peer's name and side, and how the results are compared.
CASES = [
    *(
        (f"{name}, {size[0]:,} x {size[1]:,}", ours(call, size), rival, peer(call, size), equal)
        for name, call, rival in (
            ("scoring", "evaluate", "fast-reid Cython"),
            ("re-ranking", "rerank", "fast-reid"),
        )
        for size in (MARKET, SMALL)
    ),
    *(
        (
            f"`{name}`, {count} images",
            ours("describe", name, count),
            LOOP,
            peer("block_loop", count),
            alike if name == "paper" else None,
        )
        for name, count in (("paper", 256), ("paper", 1), ("lomo", 256), ("gog-fast", 256))
    ),
    (
        "KISS, 12,936 x 512",
        ours("fit", "kiss", 12936),
        "NumPy on listed pairs",
        peer("kiss", 12936),
        None,
    ),
    (
        "KISS, 12,936 x 512",
        ours("fit", "kiss", 12936),
        "its bare arithmetic",
        peer("kiss_arithmetic", 12936),
        None,
    ),
    *(
        ("`fit`, VIPeR at 100 dimensions", ours("learner"), name, peer("learner", name), accuracy)
        for name in LEARNERS
    ),
    *(
        (
            f"search, {n} in 1,000,000 x 129",
            ours("search", 10**6, n),
            "faiss flat",
            peer("search", 10**6, n),
            equal,
        )
        for n in (1, 256)
    ),
    *(
        (
            f"loss and gradient, {s[0]} x {s[1]:,}",
            ours("loss", s),
            "PML triplet + miner",
            peer("triplet", s),
            None,
        )
        for s in ((64, 512), (256, 2048))
    ),
]

ALONE = [
    ("scoring from features, 11,659 x 82,161", ours("evaluate_features", MSMT, False)),
    ("re-ranked scoring from features, 11,659 x 82,161", ours("evaluate_features", MSMT, True)),
    ("KISS, 129,360 x 512", ours("fit", "kiss", 129360)),
    *((f"default `fit`, {n:,} x 512", ours("fit", "mce", n)) for n in (12936, 129360)),
    *((f"`paper` from {n:,} JPEG files", ours("extract_files", "paper", n)) for n in (1264, 12640)),
    *(
        (f"`{name}`, {n} image(s)", ours("describe", name, n))
        for name, n in (
            ("paper", 4096),
            ("lomo", 4096),
            ("gog-fast", 1024),
            ("gog", 32),
            ("default", 256),
            ("default", 1),
        )
    ),
    ("search, 256 in 100,000 x 129", ours("search", 10**5, 256)),
    ("`Gallery.search`, one photo, default model", ours("search_photo", False)),
    ("`mcekiss search`, one photo, saved gallery", ours("search_photo", True)),
    ("`mcekiss --help`", ours("run", ("--help",))),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "only", nargs="*", default=[""], help="run the rows whose names hold any of these"
    )
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    @cache
    def attempt(side):
        try:
            return measure(side, options.device)
        except Exception as error:
            return f"failed to run: {error!r}"

    def cost(found):
        return (
            found
            if isinstance(found, str)
            else f"{duration(found.seconds)}, {found.gigabytes:.1f} GB"
        )

    print_header("work", "ours", "peer", "peer's", "ratio", "results")
    for name, our_side, rival, their_side, compare in CASES:
        if any(word in name for word in options.only):
            a, b = attempt(our_side), attempt(their_side)
            ran = not isinstance(a, str) and not isinstance(b, str)
            ratio = f"{b.seconds / a.seconds:.1f}x" if ran else "none"
            print_row(
                name,
                cost(a),
                rival,
                cost(b),
                ratio,
                compare(a.result, b.result) if ran and compare else "",
            )
    print()
    print_header("work", "ours")
    for name, side in ALONE:
        if any(word in name for word in options.only):
            print_row(name, cost(attempt(side)))


if __name__ == "__main__":
    main()
