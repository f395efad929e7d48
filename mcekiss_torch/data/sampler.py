"""Batches of P identities with K images each."""

from collections.abc import Iterator

import numpy as np
from torch.utils.data import Sampler

from ..core.labels import JUNK, Labels, encode
from ..core.processes import place


class IdentitySampler(Sampler[list[int]]):
    """A `batch_sampler` of `identities` x `images` indices. An epoch sees about every image once.

    An identity with too few images repeats some. Under `torch.distributed` each process gets its
    own identities in every step, and all get the same number of batches. Each pass is shuffled
    anew; `set_epoch` chooses the shuffle, for example to resume.
    """

    def __init__(
        self,
        ids: Labels,
        identities: int = 16,
        images: int = 4,
        *,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
    ) -> None:
        codes = encode(ids, junk=True)[0].numpy()
        order = np.argsort(codes, kind="stable")[(codes == JUNK).sum() :]
        self.rows = np.split(order, np.bincount(codes[order]).cumsum()[:-1])
        self.rank = place()[0] if rank is None else rank
        self.world_size = place()[1] if world_size is None else world_size
        if identities < 1 or images < 1 or not 0 <= self.rank < self.world_size:
            raise ValueError(
                f"expected identities and images of 1 or more and rank < world_size, got "
                f"{identities}, {images}, {self.rank} and {self.world_size}"
            )
        if not len(order) or len(self.rows) < identities * self.world_size:
            raise ValueError(
                f"{identities} identities a batch on {self.world_size} process(es) need "
                f"{identities * self.world_size} identities, got {len(np.unique(codes[order]))}"
            )
        self.identities, self.images, self.seed, self.epoch = identities, images, seed, 0
        self._turns = np.array([-(-len(rows) // images) for rows in self.rows])

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return int(self._turns.sum()) // (self.identities * self.world_size)

    def __iter__(self) -> Iterator[list[int]]:
        random = np.random.default_rng([self.seed, self.epoch])
        self.epoch += 1
        shuffled = [random.permutation(rows) for rows in self.rows]
        taken = np.zeros(len(self.rows), dtype=int)
        wanted = self.identities * self.world_size
        for _ in range(len(self)):
            # Drawn in proportion to the turns that each has left, so that all run out together.
            left = np.maximum(self._turns - taken, 1e-6)
            chosen = random.choice(len(left), wanted, replace=False, p=left / left.sum())
            batch = [
                shuffled[i].take(np.arange(self.images) + taken[i] * self.images, mode="wrap")
                for i in chosen[self.rank :: self.world_size]
            ]
            taken[chosen] += 1
            yield np.concatenate(batch).tolist()
