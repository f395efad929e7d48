"""What a search returns."""

from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Match:
    """A gallery image. `path` is None for one that came from memory, `id` for an unlabelled one.

    `index` is its row, until something is removed.
    """

    path: str | None
    distance: float
    id: str | None
    index: int


@dataclass(frozen=True)
class Candidate:
    """An identity, with its nearest image. An unlabelled image is one, named by its path or row.

    `probability` is None without a calibration. It assumes that half of all queries are strangers.
    """

    id: str
    probability: float | None
    match: Match


class SearchResult(list[Match]):
    """The nearest images, best first, with the likeliest identities and a verdict.

    `verdict` is "known", "unsure" or "new". `caveat` is a sentence if it cannot be relied on.
    """

    def __init__(
        self,
        matches: Iterable[Match],
        candidates: list[Candidate],
        verdict: str,
        caveat: str | None,
    ) -> None:
        super().__init__(matches)
        self.candidates, self.verdict, self.caveat = candidates, verdict, caveat

    @property
    def identity(self) -> str | None:
        """The best candidate's id, if the verdict is "known"."""
        return self.candidates[0].id if self.verdict == "known" else None

    @property
    def is_new(self) -> bool | None:
        """True for "new", False for "known" and None for "unsure"."""
        return None if self.verdict == "unsure" else self.verdict == "new"
