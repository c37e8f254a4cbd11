"""Every format, mode and route gives the picture that a viewer shows."""

import io
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
import pillow_heif
import pytest
import torch
from PIL import Image, ImageCms, ImageFile

from omnizoo.media import images, load_image
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings
from omnizoo.types import InputError

pillow_heif.register_heif_opener()

CORNERS = np.array([[(220, 30, 30), (30, 220, 30)], [(30, 30, 220), (220, 220, 30)]], np.uint8)
UPRIGHT = CORNERS.repeat(32, 0).repeat(48, 1)
RAMP = np.arange(256, dtype=np.uint8).reshape(8, 32)
# How a camera stores UPRIGHT under each EXIF orientation.
STORED = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}


def saved(image, format, **options):
    file = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(file, format, **options)
    return file.getvalue()


def opened(source, **image_settings):
    [image] = open_images(source, MediaSettings().updated({"image": image_settings}), every_page=False)
    return image


def seen(source, **image_settings):
    return np.asarray(opened(source, **image_settings).load()).astype(int)


def exif_of(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    return exif.tobytes()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF", "HEIF"])
def test_orientation_is_applied_once_by_every_route(format, tmp_path):
    for orientation, stored in STORED.items():
        data = saved(stored, format, exif=exif_of(orientation))
        path = tmp_path / f"{orientation}.txt"
        path.write_bytes(data)
        expected = seen(data)
        assert np.abs(expected - UPRIGHT).mean() < 6, orientation
        with Image.open(path) as lazy, Image.open(path) as loaded:
            loaded.load()
            for source in (path, lazy, lazy, loaded, loaded.copy(), load_image(data)):
                assert np.array_equal(seen(source), expected), (orientation, source)


def test_png_size_needs_no_pixels_even_with_exif_after_them(monkeypatch):
    data, chunk = saved(STORED[6], "PNG"), b"eXIf" + exif_of(6)[6:]
    data = data[:-12] + struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) + data[-12:]
    with monkeypatch.context() as patch:
        patch.delattr(ImageFile.ImageFile, "load")
        patch.delattr(Image.Image, "load")
        sources = [opened(data), opened(Image.open(io.BytesIO(data)))]
    for image in sources:
        assert (image.size.width, image.size.height) == (96, 64)
        assert np.array_equal(image.load(), UPRIGHT)


def test_damaged_metadata_is_ignored():
    assert np.array_equal(seen(saved(UPRIGHT, "PNG", exif=b"Exif\0\0nonsense", icc_profile=b"nonsense")), UPRIGHT)


@pytest.mark.parametrize("mode", Image.MODES)
def test_every_mode_shows_black_and_white(mode):
    grey = np.array([[0, 255]], np.uint8)
    if mode.startswith("I;16"):
        image = Image.frombytes(mode, (2, 1), b"\0\0\xff\xff")
    else:
        image = Image.fromarray(grey).convert({"La": "LA", "RGBa": "RGBA"}.get(mode, "RGB")).convert(mode)
    assert np.abs(seen(image) - grey[..., None]).max() <= 1


@pytest.mark.parametrize(
    ("values", "format"),
    [
        (RAMP.astype(np.uint16) * 257, "PNG"),
        (RAMP.astype(np.uint16) * 257, "PPM"),
        ((RAMP.astype(np.uint16) * 257).astype(">u2"), "TIFF"),
        (RAMP.astype(np.int32) * 257, "TIFF"),
        (RAMP.astype(np.int32) * 8 - 1000, "TIFF"),
        (RAMP.astype(np.float32) / 255, "TIFF"),
        (RAMP.astype(np.float32), "TIFF"),
        (np.where(RAMP == 0, np.nan, RAMP / 255).astype(np.float32), "TIFF"),
    ],
)
def test_deep_samples_are_scaled_not_clipped(values, format):
    for source in (saved(values, format), Image.fromarray(values)):
        assert np.array_equal(seen(source)[..., 1], RAMP)


@pytest.mark.parametrize(
    ("mode", "key", "format"),
    [("P", 0, "GIF"), ("P", 0, "PNG"), ("P", b"\0\xff", "PNG"), ("L", 0, "PNG"), ("RGB", (0, 0, 0), "PNG")],
)
def test_a_colour_key_shows_the_background(mode, key, format):
    data = saved(Image.fromarray(np.array([[0, 90]], np.uint8)).convert(mode), format, transparency=key)
    for source in (data, Image.open(io.BytesIO(data))):
        assert seen(source).tolist() == [[[255] * 3, [90] * 3]]
        assert seen(source, rgba_background_color=(1, 2, 3)).tolist() == [[[1, 2, 3], [90] * 3]]


def test_a_16_bit_colour_key():
    data = saved(np.array([[300, 90 * 257]], np.uint16), "PNG", transparency=300)
    assert seen(data).tolist() == [[[255] * 3, [90] * 3]]


def test_alpha_is_blended_alike_from_files_and_arrays():
    rgba = np.random.default_rng(0).integers(0, 256, (9, 7, 4), np.uint8)
    alpha = rgba[..., 3:] / 255
    expected = np.rint(rgba[..., :3] * alpha + 255 * (1 - alpha))
    for source in (rgba, saved(rgba, "PNG"), saved(rgba, "TIFF"), saved(rgba, "WEBP", lossless=True)):
        assert np.array_equal(seen(source), expected)


@pytest.mark.parametrize("format", ["JPEG", "TIFF"])
def test_cmyk_is_not_inverted(format):
    assert np.abs(seen(saved(Image.new("CMYK", (8, 8), (0, 255, 255, 0)), format)) - (255, 0, 0)).max() <= 2


def test_a_profile_is_applied_unless_it_is_srgb_or_declined():
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"----").replace(b"bXYZ", b"rXYZ").replace(b"----", b"bXYZ")
    assert np.array_equal(seen(saved(UPRIGHT, "PNG", icc_profile=srgb)), UPRIGHT)
    data = saved(UPRIGHT, "PNG", icc_profile=swapped)
    for source in (data, Image.open(io.BytesIO(data)), load_image(data), saved(UPRIGHT, "TIFF", icc_profile=swapped)):
        assert np.abs(seen(source) - UPRIGHT[..., ::-1]).max() <= 1
    assert np.array_equal(seen(data, color_profile="ignore"), UPRIGHT)


@pytest.mark.parametrize(("format", "warns"), [("GIF", True), ("PNG", True), ("WEBP", True), ("MPO", False)])
def test_further_frames_warn_but_a_phone_jpeg_is_one_picture(format, warns):
    data = saved(UPRIGHT, format, save_all=True, append_images=[Image.fromarray(STORED[3])])
    for source in (data, Image.open(io.BytesIO(data))):
        [image] = open_images(source, MediaSettings(), every_page=True)
        assert bool(image.warnings) == warns
        assert np.abs(np.asarray(image.load(), int) - UPRIGHT).mean() < 6


def test_what_the_user_drew_on_a_gif_stays():
    image = Image.open(io.BytesIO(saved(UPRIGHT, "GIF", save_all=True, append_images=[Image.fromarray(STORED[3])])))
    image.paste(image.getpixel((0, 0)), (0, 0, *image.size))
    with pytest.warns(UserWarning, match="first of its frames"):
        assert (np.asarray(load_image(image)) == CORNERS[0, 0]).all()


def test_threads_can_share_a_lazy_image():
    noise = np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)
    image = Image.open(io.BytesIO(saved(noise, "PNG")))
    with ThreadPoolExecutor(8) as pool:
        assert all(np.array_equal(result, noise) for result in pool.map(load_image, [image] * 8))


def test_decode_settings_are_in_the_digest():
    clear = Image.new("RGBA", (5, 5))
    for source in (clear, saved(clear, "PNG")):
        assert opened(source).digest() == opened(source).digest()
        assert opened(source).digest() != opened(source, rgba_background_color=[0, 0, 0]).digest()


def test_a_given_image_is_converted_and_hashed_once(monkeypatch):
    spies = {name: Mock(wraps=getattr(images, name)) for name in ("as_seen", "digest_of")}
    for name, spy in spies.items():
        monkeypatch.setattr(images, name, spy)
    source = opened(Image.fromarray(UPRIGHT))
    assert np.array_equal(source.load_unchanged(source.digest()), UPRIGHT)
    assert [spy.call_count for spy in spies.values()] == [1, 1]


def test_an_image_painted_over_while_it_waits_never_loads_under_its_old_digest():
    source = opened(image := Image.fromarray(UPRIGHT))
    digest = source.digest()
    image.paste("black", (0, 0, 9, 9))
    assert np.array_equal(source.load_unchanged(digest), UPRIGHT)
    with pytest.raises(InputError, match="changed while"):
        source.load_unchanged(digest)


def test_arrays_and_tensors():
    tensor = torch.from_numpy(UPRIGHT).permute(2, 0, 1)
    for source in (UPRIGHT / 255, UPRIGHT.astype(int), UPRIGHT[None], tensor, (tensor / 255).requires_grad_()):
        assert np.array_equal(seen(source), UPRIGHT)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (np.zeros((3, 9, 3), np.uint8), "first or last"),
        (np.zeros((3, 9, 4), np.uint8), "first or last"),
        (np.zeros((9, 9, 9), np.uint8), "1, 3 or 4 channels"),
        (np.zeros((0, 9, 3), np.uint8), "empty"),
        (UPRIGHT / 127.5 - 1, "not normalised"),
        (np.full((9, 9), np.nan), "nan"),
        (saved(UPRIGHT, "JPEG")[:-200], "whole"),
        (saved(UPRIGHT, "HEIF")[:-40], "whole"),
        (saved(UPRIGHT, "EPS"), "known format"),
        (b"<!DOCTYPE html><html>", "web page"),
        (7, "not int"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(source, message):
    with pytest.raises(InputError, match=message):
        load_image(source)


def test_a_cmyk_profile_is_applied():
    """A press whose first ink prints as mid-grey, L* = 50, where the plain formula gives cyan."""
    corners = b"".join(bytes([0 if corner & 1 else 128 if corner & 8 else 255, 128, 128]) for corner in range(16))
    identity, ramp = struct.pack(">9i", *np.eye(3, dtype=int).flat * np.int64(65536)), bytes(range(256))
    table = b"mft1\0\0\0\0\4\3\2\0" + identity + ramp * 4 + corners + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(table), 0x02100000, b"prtrCMYKLab ", b"acsp").ljust(128, b"\0")
    profile = header + struct.pack(">I4sII", 1, b"A2B0", 144, len(table)) + table
    data = saved(Image.new("CMYK", (8, 8), (255, 0, 0, 0)), "JPEG", icc_profile=profile)
    assert np.abs(seen(data) - 119).max() <= 2
    converted = Image.open(io.BytesIO(data)).convert("RGB")  # keeps a profile that no longer fits its mode
    assert np.abs(seen(converted) - (0, 255, 255)).max() <= 2


@pytest.mark.parametrize("orientation", [1, 6])
@pytest.mark.parametrize(("form", "dpi"), [("TIFF", (204, 98)), ("TIFF", (600, 300)), ("PNG", (204, 98))])
def test_a_faxs_tall_pixels_become_square(form, dpi, orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    height, width, _ = STORED[orientation].shape
    squashed = Image.fromarray(STORED[orientation]).resize((width, round(height * dpi[1] / dpi[0])))
    image = opened(saved(squashed, form, dpi=dpi, exif=exif))
    assert image.load().size == (image.size.width, image.size.height) == pytest.approx((96, 64), abs=1)
    assert np.abs(np.asarray(image.load().resize((96, 64))).astype(int) - UPRIGHT).mean() < 6


def test_junk_resolutions_stretch_nothing():
    for form, dpi in [("JPEG", (72, 300)), ("PNG", (96, 72)), ("TIFF", (1, 300))]:
        assert seen(saved(UPRIGHT, form, dpi=dpi)).shape == UPRIGHT.shape
