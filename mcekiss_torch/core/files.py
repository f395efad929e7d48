"""Writing files so that an interruption or a full disk leaves what was there whole."""

import os
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO

PathLike = str | os.PathLike[str]
#: A file's bytes, or a function that writes them.
Content = bytes | Callable[[BinaryIO], object]


def write_files(contents: Mapping[Path, Content], *, overwrite: bool = False) -> None:
    """Write every file beside its place, then move them all in."""
    if not overwrite:
        for path in contents:
            if path.exists():
                raise FileExistsError(f"{path} exists: choose another name, or overwrite=True")
    drafts = {path: path.with_name(f".{uuid.uuid4().hex}.partial") for path in contents}
    try:
        for path, draft in drafts.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            with draft.open("xb") as file:
                content = contents[path]
                if isinstance(content, bytes):
                    file.write(content)
                else:
                    content(file)
                file.flush()
                os.fsync(file.fileno())
        for path, draft in drafts.items():
            draft.replace(path)
    finally:
        for draft in drafts.values():
            if draft.exists():
                draft.unlink()
