"""Training rows: all their labels, and a way to read any of them again."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..core.devices import CPU, default_device
from ..core.embedding import row_blocks
from ..core.labels import JUNK, Labels, as_text, check_length, encode
from ..core.pairs import PairLabels
from ..core.processes import assemble, fail_together, gather_objects, on_first, place
from ..core.tensors import Matrix, as_matrix, check_finite

#: Given row numbers, yields batches of this process's share: places in that list, and features.
Reader = Callable[[Tensor], Iterator[tuple[Tensor, Tensor]]]
LABEL_NAMES = ("ids", "cameras", "groups")


@dataclass(frozen=True)
class Rows:
    """Rows of two or more identities, with a same-person pair among them. Junk is left out."""

    labels: PairLabels
    #: The reader's number for each row.
    numbers: Tensor
    reader: Reader
    #: No rows, but their width, and the type and the device to work in.
    like: Tensor
    distributed: bool
    notes: Sequence[str]
    #: Whether a number names the same row in every pass, and not just one with the same labels.
    in_order: bool = True

    @classmethod
    @default_device(CPU)
    def of(
        cls,
        reader: Reader,
        like: Tensor,
        columns: Sequence[Labels | None],
        distributed: bool = False,
        role: str = "training",
    ) -> Rows:
        """`columns` are the ids, cameras and groups of every process's rows."""
        codes: list[Any] = [
            None if column is None else encode(column, name=name, junk=name == "ids")[0]
            for name, column in zip(LABEL_NAMES, columns, strict=False)
        ]
        numbers, notes = (codes[0] != JUNK).nonzero()[:, 0], []
        if junk := len(codes[0]) - len(numbers):
            notes.append(f"{junk:,} junk rows (id -1, blank or unknown) are left out.")
        labels = PairLabels(*codes)[numbers]
        if (identities := len(labels.ids.unique())) < 2:
            raise ValueError(f"expected {role} rows of two or more identities, got {identities}")
        usable = labels.usable()
        if not usable.partners.any():
            other = " from different groups" * (labels.groups is not None)
            raise ValueError(
                f"no {role} identity has two rows{other}, so there is no pair to learn from"
            )
        if labels.cameras is not None and usable.cameras is None:
            notes.append("Most identities have one camera, so pairs within a camera count too.")
        return cls(usable, numbers, reader, like, distributed, notes)

    def read(self, wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """This process's share of the wanted rows: their places in `wanted`, and their features."""
        with fail_together(self.distributed):
            for places, x in self.reader(self.numbers[wanted]):
                yield places, x.detach().to(self.like)

    def take(self, wanted: Tensor) -> Tensor:
        """The wanted rows of all processes, on the CPU."""
        blank = torch.zeros((len(wanted), self.like.shape[1]), dtype=self.like.dtype)
        result = assemble(self.reader(self.numbers[wanted]), blank, self.distributed)
        check_finite(result, "sampled features")
        return result

    def once[Result: nn.Module](self, work: Callable[[], Result]) -> Result:
        """A module that the first process makes for all."""
        if place(self.distributed)[1] == 1:
            return work()
        return on_first(lambda: work().cpu()).to(self.like.device)


def tensor_rows(
    features: Matrix,
    columns: Sequence[Labels | None],
    anchor: Tensor,
    distributed: bool = False,
    role: str = "training",
) -> Rows:
    """Rows of a matrix (N, D), with ids, cameras and groups. Each process gives its own."""
    with fail_together(distributed):
        x = checked_batch(features, columns, role)
    like = working_type(x, anchor)
    start, columns = join_shards(like, columns, distributed)

    def read(wanted: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        own = ((start <= wanted) & (wanted < start + len(x))).nonzero()[:, 0]
        for block in row_blocks(len(own), x.shape[1]):
            yield own[block], x[wanted[own[block]] - start]

    return Rows.of(read, like, columns, distributed, role)


def checked_batch(features: Matrix, columns: Sequence[Labels | None], role: str) -> Tensor:
    x = as_matrix(features, f"{role} features").detach()
    for name, column in zip(LABEL_NAMES, columns, strict=False):
        check_length(column, len(x), f"{role} {name}")
    check_finite(x, f"{role} features")
    return x


def checked_pairs(sides: Sequence[Matrix], same: Labels) -> tuple[Tensor, Tensor]:
    """The first rows followed by the second, and which pairs show one person."""
    a, b = checked_batch(sides[0], [], "first"), checked_batch(sides[1], [], "second")
    if a.shape != b.shape:
        raise ValueError(f"expected sides of one shape, got {tuple(a.shape)} and {tuple(b.shape)}")
    flags = torch.as_tensor(same, device=CPU)
    check_length(flags, len(a), "same flags")
    if flags.ndim != 1 or not ((flags == 0) | (flags.float().abs() == 1)).all():
        raise ValueError("expected `same` to hold True or 1 for one person, else False, 0 or -1")
    if (flags > 0).all() or not (flags > 0).any():
        raise ValueError("expected both same-person and different-person pairs")
    return torch.cat([a, b.to(a)]), flags > 0


def working_type(x: Tensor, anchor: Tensor) -> Tensor:
    """On the features' device, unless they are on the CPU and the metric has been moved."""
    device = anchor.device if x.device.type == "cpu" else x.device
    dtype = torch.promote_types(x.dtype, anchor.dtype)
    return torch.empty((0, x.shape[1]), dtype=dtype, device=device)


def join_shards(
    like: Tensor, columns: Sequence[Labels | None], distributed: bool
) -> tuple[int, Sequence[Labels | None]]:
    """The number of this process's first row, and the label columns of all the processes."""
    if not distributed:
        return 0, columns
    kind = like.shape[1], like.dtype, [column is None for column in columns]
    shards = gather_objects((kind, [None if c is None else as_text(c) for c in columns]))
    if any(theirs != kind for theirs, _ in shards):
        raise ValueError("expected the same feature width, dtype and kinds of label on every rank")
    joined: list[Any] = list(zip(*(texts for _, texts in shards), strict=True))
    start = sum(len(ids) for ids in joined[0][: place()[0]])
    return start, [None if pieces[0] is None else np.concatenate(pieces) for pieces in joined]
