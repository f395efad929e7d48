"""What a gallery's verdicts do to test queries."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..core.embedding import Embedding, distance_blocks
from ..core.labels import JUNK
from .ranking import Matches
from .shortlists import Shortlist, identity_distances
from .verdicts import KNOWN, NEW, UNSURE, Judge


class Outcomes(NamedTuple):
    """Per query, searched with its own identity in the gallery and, as a stranger, without."""

    #: The distances to its nearest true match and to the nearest other person, or infinity.
    genuine: Tensor
    impostor: Tensor
    best_is_right: Tensor
    #: Indices into `VERDICTS`.
    verdicts: Tensor
    stranger_verdicts: Tensor

    @classmethod
    def of(
        cls, distances: Tensor, rows: slice, matches: Matches, identity: Tensor, judge: Judge
    ) -> Outcomes:
        """From the given queries' rows of the distance matrix. `identity` numbers the gallery's."""
        columns, present, true = (x.to(distances.device) for x in matches.own_identity(rows))
        junk, own = (matches.gallery_ids == JUNK).to(distances.device), distances.gather(1, columns)
        counted = distances.masked_fill(junk, torch.inf)
        counted.scatter_reduce_(1, columns, own.masked_fill(present & ~true, torch.inf), "amax")
        found = identity_distances(counted, identity, judge.softness)
        counted.scatter_reduce_(1, columns, own.masked_fill(present, torch.inf), "amax")
        person = identity.to(columns.device)[columns[:, :1]]
        without = found.scatter(
            1, person, found.gather(1, person).masked_fill(present[:, :1], torch.inf)
        )
        return cls(
            own.masked_fill(~true, torch.inf).amin(1).cpu(),
            counted.amin(1).cpu(),
            (found.amin(1) < without.amin(1)).cpu(),
            *(judge.judge(Shortlist.of(x)).verdicts for x in (found, without)),
        )

    def rates(self) -> dict[str, float]:
        """Shares of the queries that have a match; and of all, as strangers, for false accepts."""
        enrolled, known = self.genuine.isfinite(), self.verdicts == KNOWN
        events = {
            "false_accept_rate": self.stranger_verdicts == KNOWN,
            "true_accept_rate": (known & self.best_is_right)[enrolled],
            "wrong_name_rate": (known & ~self.best_is_right)[enrolled],
            "unsure_rate": (self.verdicts == UNSURE)[enrolled],
            "mistaken_new_rate": (self.verdicts == NEW)[enrolled],
            "best_guess_rate": self.best_is_right[enrolled],
        }
        return {name: float(happened.double().mean()) for name, happened in events.items()}


def ranked_list(query: Embedding, gallery: Embedding, row: int, matches: Matches, k: int) -> Tensor:
    """The k nearest gallery columns that count for one query."""
    ((_, block),) = distance_blocks(query, gallery, [slice(row, row + 1)])
    distances = block[0].cpu()
    columns, present, true = matches.own_identity(slice(row, row + 1))
    distances[columns[present & ~true]] = torch.inf
    values, order = distances.topk(min(k, len(distances)), largest=False)
    return order[values.isfinite()]
