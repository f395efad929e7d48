"""VIPeR as labelled pairs."""

from typing import NamedTuple

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset

from ..core.files import PathLike
from ..core.labels import Labels, as_text, name_some
from .images import load_images
from .loading import load_data


class Pair(NamedTuple):
    """Two uint8 images (3, 128, 48), from cam_a and cam_b. A `DataLoader` batches each field."""

    first: Tensor
    second: Tensor
    same: bool
    first_id: int
    second_id: int


class VIPeRPairs(Dataset[Pair]):
    """Each person's two views, followed by `negatives` seeded random pairs with other people.

    `ids` restricts it to some people, such as a training split; 7 and "007" both name person 007.
    """

    def __init__(
        self, root: PathLike, ids: Labels | None = None, *, negatives: int = 1, seed: int = 0
    ) -> None:
        data = load_data(root)
        if data.layout != "VIPeR":
            raise ValueError(f"expected VIPeR's cam_a/ and cam_b/ in {root}, found {data.layout}")
        assert data.paths is not None and data.cameras is not None
        numbers = data.ids.astype(int)
        people = np.unique(numbers if ids is None else as_text(list(ids)).astype(int))
        absent = np.setdiff1d(people, numbers).tolist()
        if absent:
            raise ValueError(f"{root} has no person {name_some(absent)}")
        if not 0 <= negatives < len(people):
            raise ValueError(f"expected 0 to {len(people) - 1} negatives a person, got {negatives}")
        rows = np.lexsort((numbers, data.cameras))
        paths = data.paths[rows[np.isin(numbers[rows], people)]]
        self.images = load_images(paths.tolist()).unflatten(0, (2, len(people)))
        self.ids: list[int] = people.tolist()
        random, count = np.random.default_rng(seed), len(people)
        self.pairs = [
            (i, (i + int(step)) % count)
            for i in range(count)
            for step in [0, *(1 + random.choice(count - 1, negatives, replace=False))]
        ]

    def __len__(self) -> int:
        return len(self.pairs)

    def __getitem__(self, index: int) -> Pair:
        a, b = self.pairs[index]
        return Pair(self.images[0, a], self.images[1, b], a == b, self.ids[a], self.ids[b])
