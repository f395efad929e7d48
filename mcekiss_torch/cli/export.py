"""The export command."""

import logging
from pathlib import Path

from ..core.files import write_files
from ..reid.export import to_onnx
from ..reid.model import ReIDModel
from .destinations import check_destinations


def export(model: str, out: str, overwrite: bool = False) -> None:
    if Path(out).suffix.lower() != ".onnx":
        raise ValueError(f"expected --out to end in .onnx, got {out}")
    check_destinations([Path(out)], overwrite, inputs=[model])
    logging.getLogger("torch.onnx").setLevel(logging.CRITICAL)
    loaded = ReIDModel.load(model, device="cpu")
    write_files({Path(out): to_onnx(loaded)}, overwrite=overwrite)
    height, width = loaded.image_descriptor().size
    print(f"Wrote {out}. It takes float RGB `images` (batch, 3, {height}, {width}) in [0, 1].")
    if loaded.metric.form == "indefinite":
        print("Rank by the inner product of `query` and `gallery`; --form cosine adds `vectors`.")
