"""Timing a piece of work in a process of its own, so that its peak memory is its own too."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

TIME_LIMIT = 240

#: Prepares the inputs on a device, and returns the work to time.
Side = Callable[[str], Callable[[], Any]]


class Measured(NamedTuple):
    seconds: float
    gigabytes: float
    result: Any


def measure(side: Side, device: str) -> Measured:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply_async(_measure, (side, device)).get(TIME_LIMIT)


def peak_gigabytes(usage: resource.struct_rusage) -> float:
    return usage.ru_maxrss / (1e9 if sys.platform == "darwin" else 1e9 / 1024)


def _measure(side: Side, device: str) -> Measured:
    """The best of as many runs as fit in three seconds."""
    work, times = side(device), []
    while sum(times) < 3:
        start = time.perf_counter()
        result = work()
        torch = sys.modules.get("torch")
        if torch and torch.cuda.is_initialized():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    small = result is not None and hasattr(result, "detach")
    return Measured(
        min(times),
        peak_gigabytes(resource.getrusage(resource.RUSAGE_SELF)),
        result.detach().cpu().numpy() if small else result,
    )


def duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 1 else f"{1000 * seconds:.3g} ms"


def print_row(*cells: object) -> None:
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_header(*cells: str) -> None:
    print_row(*cells)
    print("|" + "---|" * len(cells))
