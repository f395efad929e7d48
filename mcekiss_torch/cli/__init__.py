"""The `mcekiss` command. Torch is imported only after the arguments have been read."""

import io
import os
import sys
from collections.abc import Sequence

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
