import numpy as np
import pytest
import torch
from PIL import Image

from mcekiss_torch import extract, load_images, make_descriptor


@pytest.fixture
def image(pixels):
    return Image.fromarray(pixels[0].permute(1, 2, 0).numpy()).resize((70, 150))


def test_every_route_gives_equal_features(image, tmp_path):
    image.save(tmp_path / "a.png")
    tensor = torch.from_numpy(np.array(image)).permute(2, 0, 1)
    descriptor = make_descriptor("paper")
    routes = [
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
        image,
        tensor,
        tensor / 255,
        tensor.numpy(),
    ]
    expected = descriptor(tensor[None])
    assert torch.equal(extract(routes, descriptor, "cpu"), expected.expand(6, -1))
    assert all(torch.equal(extract(route, descriptor, "cpu"), expected) for route in routes)
    assert extract([], descriptor).shape == (0, descriptor.width)


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("L", "a.PNG"),
        ("RGBA", "a.png"),
        ("LA", "a.png"),
        ("P", "a.gif"),
        ("CMYK", "a.JPG"),
        ("1", "a.bmp"),
        ("RGB", "a.webp"),
    ],
)
def test_modes_and_formats(mode, name, image, tmp_path):
    image.convert(mode).save(tmp_path / name)
    difference = load_images(tmp_path / name).float() - load_images(
        image.convert(mode).convert("RGB")
    )
    assert difference.abs().mean() < 4


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_sixteen_bits_are_scaled_not_clipped(name, image, tmp_path):
    Image.fromarray(np.array(image.convert("L")).astype(np.uint16) * 257).save(tmp_path / name)
    assert torch.equal(load_images(tmp_path / name), load_images(image.convert("L")))


def test_hidden_colours_under_transparency_do_not_count():
    first, second = (Image.new("RGBA", (4, 4), (level, 0, 0, 0)) for level in (0, 255))
    assert torch.equal(load_images(first), load_images(second))


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
def test_exif_rotation_is_honoured(name, image, tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / name, exif=exif)
    assert torch.equal(load_images(tmp_path / name), load_images(image))


def test_one_error_names_every_unreadable_image(image, tmp_path):
    image.save(tmp_path / "good.jpg")
    (tmp_path / "cut.jpg").write_bytes((tmp_path / "good.jpg").read_bytes()[:900])
    (tmp_path / "text.png").write_text("hello")
    names = ["cut.jpg", *["good.jpg"] * 600, "text.png", "gone.jpg"]
    with pytest.raises(
        ValueError, match=r"3 image.*cut.jpg.*text.png \(not an image.*gone.jpg \(No such"
    ):
        load_images([tmp_path / name for name in names])


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize("side", [9000, 11000, 60000])
def test_oversized_images_are_refused_from_their_header(side, tmp_path):
    (tmp_path / "huge.ppm").write_text(f"P6 {side} {side} 255\n")
    with pytest.raises(ValueError, match="limit of 80,000,000 pixels"):
        load_images(tmp_path / "huge.ppm")
