"""What a threshold does to test queries."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.embedding import Embedding, distance_blocks
from ..core.labels import JUNK
from .ranking import Matches


@dataclass(frozen=True)
class Closest:
    """Per query, the distance to its nearest true match and to the nearest other person: (Q,).

    Either is infinite if there is none.
    """

    genuine: Tensor
    impostor: Tensor

    @classmethod
    def of(cls, distances: Tensor, rows: slice, matches: Matches) -> "Closest":
        """From the given queries' rows of the distance matrix."""
        columns, present, true = (x.to(distances.device) for x in matches.own_identity(rows))
        own = distances.gather(1, columns)
        others = distances.masked_fill(
            (matches.gallery_ids == JUNK).to(distances.device), torch.inf
        )
        others.scatter_reduce_(1, columns, own.masked_fill(present, torch.inf), "amax")
        return cls(own.masked_fill(~true, torch.inf).amin(1).cpu(), others.amin(1).cpu())

    def rates(self, threshold: float) -> dict[str, float]:
        """False accepts: searches that name somebody once the query's own identity is taken away.

        True accepts: searches with a match in the gallery that name the right identity.
        """
        enrolled = self.genuine.isfinite()
        named = (self.genuine <= threshold) & (self.genuine < self.impostor)
        return {
            "false_accept_rate": float((self.impostor <= threshold).double().mean()),
            "true_accept_rate": float(named[enrolled].double().mean()),
        }


def ranked_list(query: Embedding, gallery: Embedding, row: int, matches: Matches, k: int) -> Tensor:
    """The k nearest gallery columns that count for one query."""
    ((_, block),) = distance_blocks(query, gallery, [slice(row, row + 1)])
    distances = block[0].cpu()
    columns, present, true = matches.own_identity(slice(row, row + 1))
    distances[columns[present & ~true]] = torch.inf
    values, order = distances.topk(min(k, len(distances)), largest=False)
    return order[values.isfinite()]
