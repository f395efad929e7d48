"""Generated people seen by two simulated cameras. Their scores say nothing about real images."""

import numpy as np
import torch
from PIL import Image, ImageDraw, ImageFilter

from ..core.pixels import DEFAULT_SIZE
from .dataset import ReIDData

_CLOTHES = np.array(
    [
        (30, 30, 35), (225, 225, 220), (120, 120, 125), (40, 55, 110), (80, 115, 170),
        (165, 45, 45), (55, 110, 70), (195, 170, 120), (215, 180, 60), (105, 70, 50),
    ]
)  # fmt: skip
_SKIN = np.array([(235, 195, 165), (200, 150, 115), (150, 105, 75), (95, 65, 45)])
_LIGHT = np.array([(1.08, 1.0, 0.86), (0.74, 0.82, 0.98)])


def demo_data(identities: int = 160, images: int = 2, seed: int = 0) -> ReIDData:
    """Drawn figures, with `images` views of each taken by the two cameras in turn."""
    random = np.random.default_rng(seed)
    views = []
    for _ in range(identities):
        figure = _figure(random)
        views += [_photograph(figure, i % 2, random) for i in range(images)]
    return ReIDData(
        ids=np.repeat([f"{i:03d}" for i in range(identities)], images),
        cameras=np.tile(["ab"[i % 2] for i in range(images)], identities),
        pixels=torch.from_numpy(np.stack(views)).permute(0, 3, 1, 2).contiguous(),
        source="demo",
        layout="synthetic people, whose scores say nothing about real images",
    )


def _figure(random: np.random.Generator) -> Image.Image:
    def color(palette: np.ndarray) -> tuple[int, ...]:
        shade = random.choice(palette) + random.normal(0, 9, 3)
        return tuple(shade.clip(0, 255).astype(int).tolist())

    image = Image.new("RGBA", (96, 256))
    draw = ImageDraw.Draw(image)
    skin, top, bottom, trim = color(_SKIN), color(_CLOTHES), color(_CLOTHES[:5]), color(_CLOTHES)
    half, waist = int(random.integers(17, 24)), int(random.integers(122, 140))
    sleeve, hem = int(random.choice([85, 128])), int(random.choice([180, 236, 236]))
    draw.ellipse((35, 8, 61, 42), skin)
    draw.chord((34, 5, 62, 36), 170, 370, color(_CLOTHES[[0, 0, 7, 9]]))
    for left, arm in ((50 - half, 39 - half), (50, 48 + half)):
        draw.rectangle((left + 2, waist, left + half - 6, 240), skin)
        draw.rectangle((left, waist, left + half - 4, hem), bottom)
        draw.rounded_rectangle((left - 1, 236, left + half - 3, 248), 4, (40, 35, 35))
        draw.rounded_rectangle((arm, 50, arm + 9, 140), 4, skin)
        draw.rounded_rectangle((arm, 46, arm + 9, sleeve), 4, top)
    draw.rounded_rectangle((48 - half, 42, 48 + half, waist), 7, top)
    pattern = random.integers(5)
    if pattern == 0:
        for y in range(54, waist - 8, 16):
            draw.rectangle((48 - half, y, 48 + half, y + 5), trim)
    elif pattern == 1:
        draw.rectangle((42, 44, 54, waist), trim)
    return image


def _photograph(figure: Image.Image, camera: int, random: np.random.Generator) -> np.ndarray:
    clutter = random.normal(random.uniform(80, 170), 22, (8, 3, 1)) + random.normal(0, 9, (8, 3, 3))
    scene = Image.fromarray(clutter.clip(0, 255).astype(np.uint8)).resize(figure.size)
    wide, tall = random.uniform(0.85, 1.25), random.uniform(0.95, 1.12)
    x, y = random.normal(0, 5, 2)
    placing = (wide, 0, 48 * (1 - wide) + x, 0, tall, 128 * (1 - tall) + y)
    moved = figure.transform(figure.size, Image.Transform.AFFINE, placing)
    scene.paste(moved, mask=moved)
    small = scene.filter(ImageFilter.GaussianBlur(1 + camera / 2)).resize(DEFAULT_SIZE[::-1])
    light = _LIGHT[camera] * random.uniform(0.75, 1.2) * random.normal(1, 0.04, 3)
    pixels = np.asarray(small) * light + random.normal(0, 4, (*DEFAULT_SIZE, 3))
    return np.asarray(pixels.clip(0, 255), dtype=np.uint8)
