"""Progress bars for long work. The library is silent unless the caller asks for them."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_shown: ContextVar[bool] = ContextVar("progress", default=False)


@contextmanager
def show_progress(shown: bool = True) -> Iterator[None]:
    """Within this block, work that takes over a second draws a bar on a terminal or notebook."""
    token = _shown.set(shown)
    try:
        yield
    finally:
        _shown.reset(token)


def track[T](items: Iterable[T], label: str, total: int | None = None) -> Iterable[T]:
    if not _shown.get():
        return items
    from tqdm.auto import tqdm

    return tqdm(items, label, total, leave=False, delay=1, disable=None)
