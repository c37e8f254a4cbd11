"""Past a limit the refusal is quick, small and names it."""

import io
import struct
import subprocess
import sys
import zlib

import pytest
from PIL import Image

from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings
from omnizoo.types import InputError

UNDER_A_CAP = """
import resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (512 << 20, 512 << 20))
resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
from omnizoo.media import load_image
from omnizoo.types import InputError
for path in sys.argv[1:]:
    try:
        print(load_image(path))
    except InputError as error:
        print(error)
"""


def saved(format, size=(77, 55), **options):
    file = io.BytesIO()
    Image.new("RGB", size).save(file, format, **options)
    return file.getvalue()


def claiming(format, side):
    """A small file whose header claims `side` by `side` pixels."""
    data = saved(format)
    if format == "PNG":
        header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
        return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]
    if format == "TIFF":
        return data.replace(struct.pack("<II", 1, 77), struct.pack("<II", 1, side)).replace(
            struct.pack("<II", 1, 55), struct.pack("<II", 1, side)
        )
    layout, *size = {"JPEG": (">HH", 55, 77), "GIF": ("<HH", 77, 55), "BMP": ("<II", 77, 55)}[format]
    return data.replace(struct.pack(layout, *size), struct.pack(layout, side, side))


def opened(source, **limits):
    return open_images(source, MediaSettings.of_engine(None, limits), every_page=False)[0]


def test_bombs_are_refused_under_a_cap_on_memory_and_time(tmp_path):
    files = {format: claiming(format, 60000) for format in ("PNG", "JPEG", "GIF", "BMP", "TIFF")}
    files["PDF"] = saved("PDF", resolution=0.4)
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    with (tmp_path / "sparse").open("wb") as file:
        file.truncate(2 << 30)
    command = [sys.executable, "-c", UNDER_A_CAP, *files, "sparse"]
    output = subprocess.check_output(command, cwd=tmp_path, text=True, timeout=120, env={"OPENBLAS_NUM_THREADS": "1"})
    *bombs, sparse = output.splitlines()
    assert ["max_pixels in media_limits" in line for line in bombs] == [True] * len(files), output
    assert "max_image_bytes in media_limits" in sparse


@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF"])
def test_a_200_megapixel_photo_is_admitted_and_pillows_limit_is_left_alone(format):
    before = Image.MAX_IMAGE_PIXELS
    assert opened(claiming(format, 14200)).size.width == 14200
    assert before == Image.MAX_IMAGE_PIXELS


@pytest.mark.parametrize("format", ["JPEG", "WEBP", "AVIF", None])
def test_the_pixel_limit_is_exact(format):
    source = saved(format) if format else Image.new("L", (77, 55))
    assert opened(source, max_pixels=77 * 55).load().size == (77, 55)
    with pytest.raises(InputError, match="max_pixels"):
        opened(source, max_pixels=77 * 55 - 1)


def test_a_slow_decoder_is_stopped_and_the_next_image_loads():
    page = saved("PDF", resolution=1)  # 88 million pixels when rendered
    with pytest.raises(InputError, match="max_decode_seconds"):
        opened(page, max_decode_seconds=0.05).load()
    assert opened(saved("PDF")).load().size == (154, 110)
