"""Image files as phones and cameras write them, as upright 8-bit sRGB."""

import io
import os
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageCms

MAX_PIXELS = 80_000_000
HEIC_SUFFIXES = (".heic", ".heif", ".hif")
#: Pillow opens these, but only another program or a plug-in could decode them.
_UNDECODED = {"BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF"}
#: Wide integers hold the first of these bit depths that their largest value fits.
_DEPTHS = (8, 12, 16)
#: Floats up to this are in [0, 1], but for rounding.
_FLOAT_WHITE = 1.002
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def is_image(name: str) -> bool:
    """By its ending. HEIC counts without its extra too, so that it is an error and not skipped."""
    return os.path.splitext(name)[1].lower() in _suffixes()


def read_photo(file: str, least_side: int | None = None) -> np.ndarray:
    """RGB (H, W, 3). Anything wrong with the file is a `ValueError` that gives the cause.

    With `least_side`, a JPEG is decoded at down to an eighth of its size, but no smaller than that.
    """
    try:
        with Image.open(file, formats=_formats()) as image:
            if least_side and image.format in ("JPEG", "MPO"):
                _check_size(image)
                image.draft(None, (least_side, least_side))
            return to_rgb(image)
    except Image.DecompressionBombError:
        raise ValueError(f"over the limit of {MAX_PIXELS:,} pixels") from None
    except Image.UnidentifiedImageError:
        if file.lower().endswith(HEIC_SUFFIXES) and "HEIF" not in _formats():
            raise ValueError("HEIC needs pillow-heif: install the `heic` extra") from None
        raise ValueError("not an image in a known format") from None
    except MemoryError:
        raise
    except Exception as error:  # On a damaged file, Pillow's decoders raise a dozen kinds.
        raise ValueError(getattr(error, "strerror", None) or str(error)) from error


def to_rgb(image: Image.Image) -> np.ndarray:
    """Upright 8-bit sRGB (H, W, 3). Transparent areas show a middle grey."""
    _check_size(image)
    wide = any(";16" in str(tile[3]) for tile in getattr(image, "tile", ()))
    image.load()  # This also turns a TIFF upright, and removes its tag.
    profile = image.info.get("icc_profile")
    # Pillow's `exif_transpose` also rewrites the tags, and fails if any is mistyped.
    if (turn := _UPRIGHT.get(int(image.getexif().get(ExifTags.Base.Orientation, 1)))) is not None:
        image = image.transpose(turn)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(np.asarray(image))
    elif wide and 0 < np.asarray(image.convert("RGB")).max() < 1 << (_DEPTHS[1] - 8):
        raise ValueError("nearly black: scale its colours to fill their 16 bits, or save 8 bits")
    if image.has_transparency_data:
        ground = Image.new("RGBA", image.size, (128, 128, 128, 255))
        image = Image.alpha_composite(ground, image.convert("RGBA"))
    if image.mode not in ("RGB", "CMYK"):
        image = image.convert("RGB")
    if isinstance(profile, bytes) and (to_srgb := _to_srgb(profile, image.mode)):
        image = to_srgb.apply(image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _check_size(image: Image.Image) -> None:
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(f"{image.width} x {image.height}, over the limit of {MAX_PIXELS:,} pixels")


def _eight_bits(levels: np.ndarray) -> Image.Image:
    """Pillow's own conversion would clip these at 255."""
    whites = [_FLOAT_WHITE] * (levels.dtype.kind == "f") + [2**depth - 1 for depth in _DEPTHS]
    if not 0 <= levels.min() <= levels.max() <= whites[-1]:
        raise ValueError("expected integers of up to 16 bits, or floats in [0, 1]")
    white = round(next(white for white in whites if levels.max() <= white))
    return Image.fromarray((levels * (255 / white)).round().clip(0, 255).astype(np.uint8))


@lru_cache(16)
def _to_srgb(profile: bytes, mode: str) -> Any:
    """None for sRGB itself, and for a damaged or unfitting profile, which viewers ignore too."""
    with suppress(OSError, ImageCms.PyCMSError):
        own = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        if not ImageCms.getProfileDescription(own).startswith("sRGB"):
            return ImageCms.buildTransform(own, ImageCms.createProfile("sRGB"), mode, "RGB")
    return None


@cache
def _formats() -> tuple[str, ...]:
    """Only these decoders ever see a file, whatever its name. The common ones are tried first."""
    with suppress(ImportError):
        import pillow_heif

        pillow_heif.register_heif_opener()
    Image.init()
    return tuple(dict.fromkeys(["JPEG", "PNG", *(f for f in Image.ID if f not in _UNDECODED)]))


@cache
def _suffixes() -> frozenset[str]:
    readable = {*_formats(), "MPO"}  # JPEG's decoder opens it.
    own = (suffix for suffix, kind in Image.registered_extensions().items() if kind in readable)
    return frozenset([*own, *HEIC_SUFFIXES])
