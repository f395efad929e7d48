import io
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageCms

from mcekiss_torch import ReIDModel, extract, load_data, load_images, make_descriptor
from mcekiss_torch.data import photos
from mcekiss_torch.data.photos import read_photo

from .conftest import ROOT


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


@pytest.mark.parametrize("ending", ["jpe", "avif", "HEIC", "jp2", "tga", "pnm", "mpo"])
def test_every_ending_is_found_and_read(ending, image, tmp_path):
    assert photos.is_image(f"a.{ending}") and not photos.is_image("a.eps")
    for name in ("anna", "bob"):
        (tmp_path / name).mkdir()
        image.save(tmp_path / name / f"1.{ending}", quality=95)
    found = load_images(load_data(tmp_path).paths)
    assert len(found) == 2 and (found.float() - load_images(image)).abs().mean() < 4


def test_heic_without_its_extra_is_named(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pillow_heif", None)
    monkeypatch.setattr(photos, "_formats", lambda: ("JPEG",))
    (tmp_path / "a.heic").write_bytes(b"\0\0\0\x18ftypheic")
    with pytest.raises(ValueError, match="a.heic .*`heic` extra"):
        load_images(tmp_path / "a.heic")


def test_a_mistyped_tag_does_not_stop_the_rotation(image, tmp_path):
    tags = struct.pack("<HHII", 0x0112, 3, 1, 6) + struct.pack("<HHI4s", 0x011A, 2, 3, b"72")
    exif = b"Exif\0\0II*\0" + struct.pack("<IH", 8, 2) + tags + bytes(4)
    image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "a.jpg", exif=exif, quality=95)
    assert (load_images(tmp_path / "a.jpg").float() - load_images(image)).abs().mean() < 4


@pytest.mark.parametrize("white", [255, 4095])
@pytest.mark.parametrize("dtype", [np.uint16, np.int32, np.float32])
def test_narrow_values_in_a_wide_file(white, dtype, image, tmp_path):
    grey = image.convert("L")
    Image.fromarray((np.array(grey) * (white / 255)).round().astype(dtype)).save(tmp_path / "a.tif")
    assert torch.equal(load_images(tmp_path / "a.tif"), load_images(grey))


def test_twelve_bit_colours_that_pillow_would_truncate_are_refused(tmp_path):
    def chunk(kind, data):
        return (
            struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))
        )

    header = chunk(b"IHDR", struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0))
    pixel = chunk(b"IDAT", zlib.compress(struct.pack(">BHHH", 0, 4000, 2000, 100)))
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + header + pixel + chunk(b"IEND", b""))
    with pytest.raises(ValueError, match="a.png .nearly black"):
        load_images(tmp_path / "a.png")


def test_colour_profiles_are_applied_and_damaged_ones_ignored(image, tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    # A space whose red is sRGB's green, and whose green is its red.
    swapped = srgb.replace(b"rXYZ", b"?XYZ").replace(b"gXYZ", b"rXYZ").replace(b"?XYZ", b"gXYZ")
    swapped = swapped.replace("sRGB".encode("utf-16-be"), "GRB_".encode("utf-16-be"))
    assert ImageCms.getProfileDescription(io.BytesIO(swapped)).startswith("GRB")
    for profile, order in ((swapped, [1, 0, 2]), (srgb, [0, 1, 2]), (b"damaged", [0, 1, 2])):
        image.save(tmp_path / "a.png", icc_profile=profile)
        assert (
            load_images(tmp_path / "a.png").int() - load_images(image)[:, order]
        ).abs().max() < 3


@pytest.fixture
def large_jpeg(tmp_path, pixels):
    """It is stored on its side, as by a phone."""
    exif = Image.Exif()
    exif[0x0112] = 6
    upright = Image.fromarray(pixels[0].permute(1, 2, 0).numpy()).resize((1100, 2500))
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "large.jpg", exif=exif)
    return tmp_path / "large.jpg"


def test_a_large_jpeg_is_drafted_and_its_boxes_are_not(large_jpeg):
    assert read_photo(str(large_jpeg), 256).shape == (625, 275, 3)
    with Image.open(large_jpeg) as image:
        whole = load_images(image)
    assert 0 < (load_images(large_jpeg).float() - whole).abs().mean() < 1
    assert torch.equal(load_images(f"{large_jpeg}#xywh=0,0,1100,2500"), whole)


def test_a_version_1_model_still_decodes_all_of_a_large_jpeg(large_jpeg, model, tmp_path):
    ReIDModel.load(ROOT / "tests/version1/paper.safetensors").save(tmp_path / "old")
    model.save(tmp_path / "new")
    for name in ("old", "new"):
        loaded = ReIDModel.load(tmp_path / name)
        with Image.open(large_jpeg) as image:
            by_path, whole = loaded.embed([large_jpeg]).vectors, loaded.embed([image]).vectors
        assert torch.equal(by_path, whole) == (name == "old")
