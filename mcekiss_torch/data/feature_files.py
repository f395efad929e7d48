"""Features from elsewhere, and for elsewhere: .npz files and layumi's .mat."""

import zipfile
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from torch import Tensor

from ..core.extras import import_extra
from ..core.files import PathLike, write_files
from ..core.parts import Part, as_parts
from ..core.tensors import as_matrix, check_finite
from .dataset import ReIDData

FORMAT_VERSION = 1
_KEYS = ("features", "ids", "cameras", "split", "groups", "paths", "parts", "part_names")


def read_npz(path: Path) -> ReIDData:
    """`features` and `ids`; optionally `cameras`, `split`, `groups`, `paths` and `parts`."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as archive:
            names = archive.files
            wanted = (*_KEYS, "distractor_id", "format_version")
            arrays = {key: archive[key] for key in wanted if key in names}
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        hint = " Save text with np.array(values, dtype=str)." if "pickle" in str(error) else ""
        raise ValueError(f"{path} is not a readable .npz: {error}.{hint}") from error
    if int(arrays.get("format_version", FORMAT_VERSION)) > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer mcekiss-torch: upgrade to read it")
    if "features" not in arrays or "ids" not in arrays:
        raise ValueError(f"{path} needs the arrays 'features' and 'ids'; it has {names}")
    for key in ("ids", "paths", "cameras", "groups", "split"):
        if key in arrays and arrays[key].shape != arrays["features"].shape[:1]:
            shapes = f"{arrays['features'].shape}, got {key!r} of shape {arrays[key].shape}"
            raise ValueError(f"{path}: expected an entry per row of the features {shapes}")
    return ReIDData(
        arrays["ids"],
        arrays.get("paths"),
        arrays.get("cameras"),
        arrays.get("groups"),
        arrays.get("split"),
        features=_checked(arrays["features"], path),
        parts=_read_parts(arrays["parts"], arrays.get("part_names")) if "parts" in arrays else None,
        source=str(path),
        layout="feature file",
        distractor_id=str(arrays["distractor_id"]) if "distractor_id" in arrays else None,
        passed_over=[f"array {name!r}" for name in names if name not in wanted],
    )


def write_npz(
    path: PathLike,
    data: ReIDData,
    features: Tensor | Iterable[Tensor],
    parts: Sequence[Part] | None = None,
    *,
    overwrite: bool = False,
) -> None:
    """Save features (N, D), whole or in blocks of rows, with the data's labels."""
    arrays: dict[str, Any] = {
        "format_version": FORMAT_VERSION,
        "ids": data.ids,
        "cameras": data.cameras,
        "split": data.roles,
        "groups": data.groups,
        "paths": data.paths,
        "distractor_id": data.distractor_id,
    }
    if parts:
        arrays["parts"] = [(i, *span) for i, part in enumerate(parts) for span in part.blocks]
        arrays["part_names"] = [part.name for part in parts]
    present = {key: value for key, value in arrays.items() if value is not None}

    def write(file: BinaryIO) -> None:
        with zipfile.ZipFile(file, "w") as archive:
            for key, value in present.items():
                with archive.open(f"{key}.npy", "w", force_zip64=True) as member:
                    np.save(member, value)
            with archive.open("features.npy", "w", force_zip64=True) as member:
                for i, block in enumerate([features] if isinstance(features, Tensor) else features):
                    values = block.detach().cpu().contiguous().numpy()
                    if not i:
                        header = np.lib.format.header_data_from_array_1_0(values)
                        header["shape"] = (len(data), values.shape[1])
                        np.lib.format.write_array_header_1_0(member, header)
                    member.write(values.data)

    write_files({Path(path): write}, overwrite=overwrite)


def read_mat(path: Path) -> ReIDData:
    """layumi's `pytorch_result.mat`: queries and a gallery, with nothing to train on."""
    scipy_io = import_extra("scipy.io", "mat")
    try:
        arrays = scipy_io.loadmat(path)
    except (ValueError, OSError, NotImplementedError, scipy_io.matlab.MatReadError) as error:
        raise ValueError(f"{path} is not a readable .mat file: {error}") from error
    sides = ("query", "gallery")
    missing = [
        k for side in sides for end in ("f", "label", "cam") if (k := f"{side}_{end}") not in arrays
    ]
    if missing:
        raise ValueError(f"{path} is not a pytorch_result.mat: it lacks {', '.join(missing)}")
    ids, cameras = (
        np.concatenate([arrays[f"{side}_{end}"].ravel() for side in sides])
        for end in ("label", "cam")
    )
    features = [arrays[f"{side}_f"] for side in sides]
    return ReIDData(
        ids,
        cameras=cameras,
        roles=np.repeat(sides, [len(rows) for rows in features]),
        features=_checked(np.concatenate(features), path),
        source=str(path),
        layout="pytorch_result.mat",
    )


def _checked(features: np.ndarray, path: Path) -> Tensor:
    matrix = as_matrix(features, f"the features in {path}")
    check_finite(matrix, f"the features in {path}")
    return matrix


def _read_parts(table: np.ndarray, names: np.ndarray | None) -> tuple[Part, ...]:
    """Rows of (start, stop), one per part, or of (part, start, stop), one per block."""
    if table.ndim != 2 or table.shape[1] not in (2, 3) or table.dtype.kind not in "iu":
        raise ValueError(
            "expected 'parts' as integer rows of (start, stop) or (part, start, stop), "
            f"got {table.dtype} of shape {table.shape}"
        )
    if table.shape[1] == 2:
        return as_parts(table)
    numbers = np.unique(table[:, 0])
    titles = [f"part {number}" for number in numbers] if names is None else names.tolist()
    return as_parts(
        Part(title, tuple((a, b) for i, a, b in table.tolist() if i == number))
        for number, title in zip(numbers, titles, strict=True)
    )
