"""Independent pieces of work, each on a core of its own.

Torch shares out every operation, and its threads wait for each other after each. That wastes most
of the time on small operations, and nearly all of it while another program takes one of the cores.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache

import torch


def each[Item, Result](
    work: Callable[[Item], Result],
    items: Iterable[Item],
    device: torch.device,
    threaded: bool = True,
) -> list[Result]:
    """`work` on every item, in the caller's autograd mode. A GPU takes them one after the other."""
    items = list(items)
    threaded = threaded and device.type == "cpu" and not torch.compiler.is_compiling()
    if not threaded or len(items) < 2 or (threads := torch.get_num_threads()) < 2:
        return [work(item) for item in items]
    inference, gradients = torch.is_inference_mode_enabled(), torch.is_grad_enabled()

    def alike(item: Item) -> Result:
        with torch.inference_mode(inference), torch.set_grad_enabled(gradients):
            return work(item)

    futures = [_pool(threads, os.getpid()).submit(alike, item) for item in items]
    try:
        return [future.result() for future in futures]
    finally:  # After an error, nothing may go on running behind the caller's back.
        wait([future for future in futures if not future.cancel()])


@cache
def _pool(threads: int, process: int) -> ThreadPoolExecutor:
    """Workers whose own operations take one core each. A forked process needs new ones."""
    pool, everybody = ThreadPoolExecutor(threads), threading.Barrier(threads)

    def take_one_core(_: int) -> None:
        torch.get_num_threads()  # A thread's first call would undo the next line.
        torch.set_num_threads(1)
        everybody.wait()

    list(pool.map(take_one_core, range(threads)))
    torch.set_num_threads(threads)  # Threads that start later take the last number that was set.
    return pool
