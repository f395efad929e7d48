"""Writing files so that an interruption, a full disk or another writer leaves them whole."""

import os
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]
#: A file's bytes, or a function that writes them.
Content = bytes | Callable[[BinaryIO], object]


def write_files(contents: Mapping[Path, Content], *, overwrite: bool = False) -> None:
    """Write every file beside its place, then move them all in.

    A link is followed, and a file that is replaced keeps its permissions.
    """
    drafts = {}
    with ExitStack() as cleanup:
        for name, content in contents.items():
            if name.exists() and not overwrite:
                raise FileExistsError(f"{name} exists: choose another name, or overwrite=True")
            path = Path(os.path.realpath(name))
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = drafts[path] = path.with_name(f".{uuid.uuid4().hex}.partial")
            with _naming(name):
                draft.touch(exist_ok=False)
                cleanup.callback(draft.unlink, missing_ok=True)
                _write(draft, content, (path if path.exists() else draft).stat().st_mode)
        if not overwrite:
            _claim(list(drafts))
        for path, draft in drafts.items():
            draft.replace(path)


def _write(draft: Path, content: Content, mode: int) -> None:
    draft.chmod(0o600)
    with draft.open("wb") as file:
        if isinstance(content, bytes):
            file.write(content)
        else:
            content(file)
    with draft.open("rb+") as file:  # Opened again, as a writer may have replaced it by its name.
        os.fsync(file.fileno())
    draft.chmod(mode)


@contextmanager
def _naming(path: Path) -> Iterator[None]:
    """A failed write names no file, or the draft."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def _claim(paths: list[Path]) -> None:
    """Make all of these files or none, failing if another writer has just made one."""
    with ExitStack() as undo:
        for path in paths:
            path.touch(exist_ok=False)
            undo.callback(path.unlink)
        undo.pop_all()
