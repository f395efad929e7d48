"""Queries and their ranked matches as a picture."""

import io
from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..experiments.results import Strip
from .plots import RIGHT, WRONG

_BORDERS = {True: RIGHT, False: WRONG, None: "#8a8f98"}
_GAP, _TITLE, _CAPTION = 8, 22, 34


def draw_strips(strips: Sequence[Strip]) -> Image.Image:
    """One row per query. A match is framed green if right, red if wrong and grey if not known."""
    images = [strip.pixels for strip in strips if strip.pixels is not None]
    height, width = images[0].shape[2:]
    step, pitch = max(width, 64) + _GAP, _TITLE + height + _CAPTION + _GAP
    columns = max(map(len, images))
    picture = Image.new("RGB", (max(columns * step + 4 * _GAP, 360), pitch * len(strips)), "white")
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(12)
    for row, strip in enumerate(strips):
        top = row * pitch + _TITLE
        draw.text((_GAP, top - _TITLE + 3), strip.title, "black", font)
        for column, (pixels, caption) in enumerate(zip(images[row], strip.captions, strict=True)):
            left = _GAP + column * step + 2 * _GAP * bool(column)
            picture.paste(to_image(pixels), (left, top))
            if column:
                frame = (left - 3, top - 3, left + width + 2, top + height + 2)
                draw.rectangle(frame, outline=_BORDERS[strip.right[column - 1]], width=3)
            for i, line in enumerate(caption.splitlines()[:2]):
                while draw.textlength(line, font) > step - 4:
                    line = line[:-1]
                draw.text((left - 2, top + height + 5 + 14 * i), line, "black", font)
    return picture


def to_image(pixels: Tensor) -> Image.Image:
    return Image.fromarray(pixels.permute(1, 2, 0).cpu().numpy())


def encode(image: Image.Image, kind: str) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, kind, quality=90)
    return buffer.getvalue()
