"""Peak memory and time of `fit_batches` on generated rows, as their number grows."""

import argparse
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from mcekiss_torch import MCEKISS

from .harness import duration, peak_gigabytes, print_header, print_row

WIDTH, BATCH, ROWS_PER_IDENTITY, CAMERAS = 512, 1000, 10, 4


@dataclass
class Generated:
    """Batches that exist only while they are read."""

    rows: int

    def __iter__(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        generator, noise = torch.Generator().manual_seed(0), torch.linspace(1, 5, WIDTH)
        for start in range(0, self.rows, BATCH):
            numbers = torch.arange(start, start + BATCH)
            centers = torch.randn(BATCH // ROWS_PER_IDENTITY, WIDTH, generator=generator)
            x = noise * torch.randn(BATCH, WIDTH, generator=generator)
            x += centers.repeat_interleave(ROWS_PER_IDENTITY, 0)
            yield x, numbers // ROWS_PER_IDENTITY, numbers % CAMERAS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[10_000, 100_000, 1_000_000])
    parser.add_argument(
        "--here", action="store_true", help="fit in this process, and print nothing"
    )
    options = parser.parse_args()
    if options.here:
        MCEKISS().fit_batches(Generated(options.rows[0]))
        return
    print_header("rows", "time", "memory")
    for rows in options.rows:
        start = time.perf_counter()
        child = subprocess.Popen([sys.executable, "-m", "benchmarks.memory", "--here", str(rows)])
        _, status, usage = os.wait4(child.pid, 0)
        cost = duration(time.perf_counter() - start), f"{peak_gigabytes(usage):.2f} GB"
        print_row(f"{rows:,}", *(["failed"] if status else cost))


if __name__ == "__main__":
    main()
