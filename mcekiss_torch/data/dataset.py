"""A labelled collection of images or of feature rows."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ..core.labels import Labels, as_text, blanked, check_length, is_junk, name_some
from ..core.parts import Part
from .folders import is_hidden
from .vocabulary import ROLE_OF_WORD, ROLES


@dataclass(eq=False)
class ReIDData:
    """One entry per image in every column. Labels are kept as text.

    The images are `pixels` (N, 3, H, W) if given, else the files in `paths`; `features` (N, D)
    stand in for both. `roles` is the data's own split, with values such as train, test, query
    and gallery. A group (a burst or a track) belongs to one identity; a blank one is an image
    on its own.
    """

    ids: np.ndarray
    paths: np.ndarray | None = None
    cameras: np.ndarray | None = None
    groups: np.ndarray | None = None
    roles: np.ndarray | None = None
    pixels: Tensor | None = None
    features: Tensor | None = None
    parts: Sequence[Part] | None = None
    source: str = "arrays"
    layout: str = "arrays"
    #: Ids of the images that show nobody in particular: negatives in a gallery, and nothing else.
    distractor_id: str | None = None
    passed_over: list[str] = field(default_factory=list)
    #: Whether all the ids may be blank.
    unlabelled: bool = False

    def __post_init__(self) -> None:
        self.ids = as_text(self.ids)
        for name in ("paths", "cameras", "groups", "roles"):
            column: Labels = getattr(self, name)
            if column is not None:
                column = (
                    np.asarray(column, str) if name == "paths" else blanked(as_text(column, name))
                )
                if column.shape != self.ids.shape:
                    raise ValueError(f"expected {len(self)} {name}, one per row, got {column.size}")
                setattr(self, name, column)
        check_length(self.pixels, len(self), "images")
        check_length(self.features, len(self), "feature rows")
        if self.paths is None and self.pixels is None and self.features is None:
            raise ValueError("expected paths, pixels or features beside the ids")
        self.junk = is_junk(self.ids)
        if self.junk.all() and not self.unlabelled:
            raise ValueError(f"{self.source} has no image with an id; --unlabelled needs none")
        self.junk &= not self.junk.all()
        self.cameras = self._complete("camera", self.cameras)
        roles = self._complete("split", self.roles)
        self.roles = None if roles is None else self._standard(np.char.lower(roles))
        if self.groups is not None and (self.groups == "").all():
            self.groups = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def people(self) -> np.ndarray:
        """Which rows show an identity: (N,) booleans."""
        named = ~is_junk(self.ids) if self.unlabelled else ~self.junk
        return np.asarray(named & (self.ids != self.distractor_id))

    @property
    def views(self) -> np.ndarray | None:
        """The cameras if there are several; with one or none the same-camera rule is off."""
        if self.cameras is None or len(np.unique(self.cameras[~self.junk])) < 2:
            return None
        return self.cameras

    def has_role(self, *roles: str) -> np.ndarray:
        """Which rows the data's own split puts in any of these parts: (N,) booleans."""
        if self.roles is None:
            return np.zeros(len(self), dtype=bool)
        return np.isin(self.roles, roles) & ~self.junk

    def units(self, by_id: bool = True) -> np.ndarray:
        """Codes for what must stay together: a group, or else a single image.

        With `by_id`, two identities' groups of one name are two groups.
        """
        if self.groups is None:
            return np.arange(len(self))
        names = np.stack([self.ids, self.groups] if by_id else [self.groups], 1)
        codes = np.unique(names, axis=0, return_inverse=True)[1]
        return np.where(self.groups == "", len(self) + np.arange(len(self)), codes.ravel())

    def labels(
        self, rows: np.ndarray, by_id: bool = True
    ) -> tuple[np.ndarray, np.ndarray | None, Tensor | None]:
        """Ids, cameras and groups of some rows, as fitting and scoring take them."""
        views = self.views
        # An image that is both a query and in the gallery must not find itself.
        grouped = self.groups is not None or self.has_role("both").any()
        groups = torch.from_numpy(self.units(by_id)[rows]) if grouped else None
        return self.ids[rows], None if views is None else views[rows], groups

    def name(self, row: int) -> str:
        return f"row {row}" if self.paths is None else str(self.paths[row])

    def counts(self) -> dict[str, int]:
        return {
            "identities": len(np.unique(self.ids[self.people])),
            "images": len(self),
            "cameras": 0 if self.cameras is None else len(np.unique(self.cameras[~self.junk])),
            "groups": 0 if self.groups is None else len(np.unique(self.units()[self.people])),
            "junk": int(self.junk.sum()),
            "distractors": int((self.ids == self.distractor_id).sum()),
            "passed_over": len(self.passed_over),
        }

    def summary(self) -> str:
        n = self.counts()
        found = [f"{n[key]:,} {key}" for key in ("identities", "images") if n[key]]
        found += [f"{n[key]:,} {key}" for key in ("cameras", "groups") if n[key] > 1]
        lines = [f"{self.source} ({self.layout}): {', '.join(found)}"]
        if self.views is None:
            lines.append("One camera or none, so the same-camera rule is off.")
        if held := int(self.has_role("val").sum()):
            lines.append(f"{held:,} validation images take no part in the data's own split.")
        return "\n".join([*lines, *self.remarks()])

    def remarks(self) -> list[str]:
        """What names nobody, and what was not read."""
        lines, n = [], self.counts()
        if n["junk"]:
            first = self.name(int(self.junk.argmax()))
            lines.append(f"{n['junk']:,} junk images have no id, or one like -1; first {first}.")
        if n["distractors"]:
            lines.append(f"{n['distractors']:,} distractors stay in the gallery as non-matches.")
        if self.passed_over:
            names = sorted(self.passed_over, key=lambda name: is_hidden(name.split("/")[-1]))
            lines.append(f"Passed over {n['passed_over']:,}: {name_some(names, 5)}")
        return lines

    def __repr__(self) -> str:
        return self.summary()

    def _standard(self, words: np.ndarray) -> np.ndarray:
        """Validation stands in for a missing test part, and beside queries that is the gallery."""
        roles = np.array([ROLE_OF_WORD.get(word, word) for word in words.tolist()], dtype=object)
        unknown = ~np.isin(roles, [*ROLES])
        found = name_some(sorted(set(words[unknown & ~self.junk].tolist())), 3)
        self._refuse(unknown, f"a split other than train, val, test, query, gallery ({found})")
        present = set(roles[~self.junk])
        if present <= {"train", "val"}:
            roles[roles == "val"] = "test"
        elif "query" in present and not present & {"gallery", "both"}:
            roles[roles == "test"] = "gallery"
        return roles.astype(str)

    def _complete(self, name: str, column: np.ndarray | None) -> np.ndarray | None:
        """None for a column that is blank throughout; an error for one that is blank in part."""
        if column is None or (column[~self.junk] == "").all():
            return None
        self._refuse(column == "", f"no {name}, though others have one")
        return column

    def _refuse(self, wrong: np.ndarray, cause: str) -> None:
        names = [self.name(row) for row in np.flatnonzero(wrong & ~self.junk).tolist()]
        if names:
            raise ValueError(
                f"{self.source}: {len(names)} image(s) have {cause}: {name_some(names)}"
            )
