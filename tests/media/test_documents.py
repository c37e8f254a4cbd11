"""PDFs and multi-page TIFFs."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2
import pytest
from PIL import Image

from omnizoo.media import load_image
from omnizoo.media.images import open_images
from omnizoo.media.settings import MediaSettings
from omnizoo.types import InputError

PAGES = [((60, 40), (250, 0, 0)), ((30, 50), (0, 250, 0)), ((60, 40), (0, 0, 250))]


def document(format, **options):
    file = io.BytesIO()
    first, *rest = (Image.new("RGB", size, color) for size, color in PAGES)
    first.save(file, format, save_all=True, append_images=rest, **{"resolution": 144} | options)
    return file.getvalue()


def pages_of(source, limits=None, **image_settings):
    return open_images(source, MediaSettings.of_engine({"image": image_settings}, limits), every_page=True)


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
def test_each_page_is_an_image_and_threads_may_load_them(format):
    pages = pages_of(document(format))
    with ThreadPoolExecutor(3) as pool:
        pictures = list(pool.map(lambda page: page.load(), pages))
    for page, picture, (size, color) in zip(pages, pictures, PAGES, strict=True):
        assert (page.size.width, page.size.height) == picture.size == size
        assert np.abs(np.asarray(picture, int) - color).max() <= 3
        assert not page.warnings
    assert len({page.digest() for page in pages}) == 3


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
def test_elsewhere_the_first_page_comes_with_a_warning(format):
    with pytest.warns(UserWarning, match="first of its 3 pages"):
        assert load_image(document(format)).size == (60, 40)


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
def test_too_many_pages(format):
    with pytest.raises(InputError, match="max_items"):
        pages_of(document(format), {"max_items": 2})


def test_an_opened_tiff_is_all_its_pages_unless_one_was_chosen():
    image = Image.open(io.BytesIO(document("TIFF")))
    assert len(pages_of(image)) == len(pages_of(image)) == 3
    image.seek(1)
    [page] = pages_of(image)
    assert page.load().getpixel((0, 0)) == PAGES[1][1]


def test_a_tiff_preview_is_not_a_page():
    file, preview = io.BytesIO(), Image.new("L", (4, 4))
    preview.encoderinfo = {"tiffinfo": {254: 1}}
    Image.new("L", (8, 8)).save(file, "TIFF", save_all=True, append_images=[preview])
    assert [page.size.width for page in pages_of(file)] == [8]


def test_a_turned_page_at_another_resolution():
    pdf, file = pypdfium2.PdfDocument.new(), io.BytesIO()
    pdf.new_page(595.28, 841.89).set_rotation(90)
    pdf.save(file)
    [page], [usual] = pages_of(file, dpi=100), pages_of(file)
    assert page.load().size == (1170, 827)
    assert page.load().getextrema() == ((255, 255),) * 3
    assert page.digest() != usual.digest()


def test_a_damaged_pdf_costs_only_itself():
    with pytest.raises(InputError, match="whole"):
        pages_of(document("PDF")[:200])
    assert len(pages_of(document("PDF"))) == 3
