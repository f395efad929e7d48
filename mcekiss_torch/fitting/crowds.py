"""Two ways to tell which unlabelled rows show one individual."""

from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.embedding import Embedding, distance_blocks, row_blocks
from ..core.tensors import unit_rows
from ..evaluation.grouping import group
from . import recipe
from .folds import seeded


@dataclass(frozen=True)
class Crowd:
    """Rows, `some` of which stand for all, and the `middle` and `deviation` of their distances."""

    z: Embedding
    some: Tensor
    cameras: Tensor | None
    groups: Tensor | None
    middle: float
    deviation: float

    @classmethod
    def of(
        cls, vectors: Tensor, some: Tensor, cameras: Tensor | None, groups: Tensor | None
    ) -> Crowd:
        z = Embedding(vectors)
        usual = z[some].distances(z[some])[~torch.eye(len(some), dtype=torch.bool)]
        middle, far = np.quantile(usual.numpy(), [0.5, 0.84]).tolist()
        return cls(z, some, cameras, groups, middle, far - middle)

    def by_nearness(self) -> Tensor:
        """Nearly all pairs show two individuals, so a match is nearer than chance lets those come.

        This needs no idea of how many photos an individual has.
        """
        z, near = self.z, max(round(recipe.GUESS_NEAR_SHARE * len(self.some)), 4)
        blocks = distance_blocks(z, z[self.some], row_blocks(len(z), len(self.some)))
        levels = torch.cat([x.topk(near, largest=False).values[:, -1] for _, x in blocks])
        chance = float(torch.special.ndtri(torch.tensor(1 - 1 / len(z), dtype=torch.float64)))
        limit = self.middle - recipe.GUESS_STRICTNESS * chance * self.deviation
        views = [view for view in (self.cameras, self.groups) if view is not None]
        levelled = replace(z, offsets=levels - levels.mean())
        return group(levelled, limit, views, recipe.VIEW_PENALTY * self.deviation)

    def by_company(self, size: float) -> Tensor:
        """One individual's rows, of which there are about `size`, share their mutual neighbours.

        This keeps lookalikes apart far better. Each row gets a random code, so that the cosine of
        two sets' sums is about their overlap.
        """
        count = min(round(recipe.COMPANY_FACTOR * size), recipe.MOST_COMPANY, len(self.z))
        lists = self._neighbors(max(count, 2))
        mutual = (lists[lists] == torch.arange(len(lists))[:, None, None]).any(2)
        codes = torch.randn(len(lists), recipe.CODE_WIDTH, generator=seeded(0))
        sets = F.embedding_bag(lists, codes, mode="sum", per_sample_weights=mutual.to(codes))
        closest = lists[:, : max(round(recipe.CLOSEST_SHARE * count), 1)]
        shared = unit_rows(F.embedding_bag(closest, unit_rows(sets)))
        return group(Embedding(shared), 2 - 2 * recipe.LEAST_OVERLAP)

    def _neighbors(self, count: int) -> Tensor:
        """Each row's nearest, itself first: (N, count). Its own group's frames would fill them."""
        lists = []
        for rows, block in distance_blocks(self.z, self.z, row_blocks(len(self.z), len(self.z))):
            if self.cameras is not None:
                penalty = recipe.CAMERA_PENALTY * self.deviation
                block += penalty * (self.cameras[rows, None] == self.cameras)
            if self.groups is not None:
                block.masked_fill_(self.groups[rows, None] == self.groups, torch.inf)
            block[:, rows].diagonal().fill_(-torch.inf)
            lists.append(block.topk(count, largest=False).indices)
        return torch.cat(lists)
