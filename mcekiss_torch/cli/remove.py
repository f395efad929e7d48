"""The remove command."""

from collections.abc import Sequence

from ..reid.entries import Entries
from .terminal import show


def remove(gallery: str, ids: Sequence[str] = (), photos: Sequence[str] = ()) -> None:
    if not ids and not photos:
        raise ValueError("give --id or --photo to say what to remove")
    entries = Entries.load(gallery)
    count = entries.remove(ids, photos)
    entries.save(gallery, overwrite=True)
    show(f"Removed {count:,} images from {gallery}; {len(entries):,} are left.")
