"""The `mcekiss` command. Torch is imported only after the arguments have been read."""

import gc
import io
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from .arguments import make_parser
from .terminal import show


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. A user's mistake is one line on standard error and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    options = vars(make_parser().parse_args(argv))
    if os.path.isdir("/sys/kernel/mm/transparent_hugepage"):
        # Torch then puts large tensors on huge pages, which saves most of their page faults.
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    try:
        with _imports_kept() if argv is None else nullcontext():
            from . import commands
        commands.run(options)
    except KeyboardInterrupt:
        print("mcekiss: interrupted", file=sys.stderr)
        return 130
    except BrokenPipeError:
        # The reader has left, as `head` does. Python would report the pipe again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, ImportError, MemoryError) as error:
        message = " ".join(str(error).splitlines()) or type(error).__name__
        show(f"mcekiss: error: {message}", aside=True)
        return 1
    return 0


@contextmanager
def _imports_kept() -> Iterator[None]:
    """Searching torch's modules for garbage, while they load and at exit, takes half a second."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
