"""PDFs and multi-page TIFFs."""

import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2
import pytest
from PIL import Image

from omnizoo.media import load_image, load_pages
from omnizoo.media.images import chosen_pages, open_images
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


def numbers_of(pictures):
    """Each page has one strong colour."""
    return [int(np.argmax(picture.getpixel((5, 5)))) + 1 for picture in pictures]


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
@pytest.mark.parametrize(
    ("pages", "wanted"), [(None, [1, 2, 3]), (2, [2]), ("2-", [2, 3]), (" 3, 1 - 2", [3, 1, 2]), ("1-2,2,1", [1, 2])]
)
def test_pages_are_chosen_as_in_a_print_dialog(format, pages, wanted):
    assert numbers_of(load_pages(document(format), pages)) == wanted
    settings = MediaSettings.of_engine({"image": {"pages": pages}}, {"max_items": 1})
    assert chosen_pages(document(format), settings).numbers == wanted


@pytest.mark.parametrize("pages", ["", "0", "3-2", "-2", "1,,2", "1 2", "two", "1.5", -1, True, [1], "1," * 2000 + "1"])
def test_a_choice_that_cannot_be_read(pages):
    with pytest.raises(InputError, match=r"^pages (must be|lists)"):
        load_pages(document("PDF"), pages)


def test_pages_past_the_end():
    with pytest.warns(UserWarning, match="it has 3 pages, and pages is '2-999999999'"):
        assert numbers_of(load_pages(document("PDF"), "2-999999999")) == [2, 3]
    with pytest.raises(InputError, match="it has 3 pages, and pages is '4-'"):
        load_pages(document("PDF"), "4-")


@pytest.mark.parametrize("format", ["PDF", "TIFF"])
def test_only_chosen_pages_count_and_each_keeps_its_digest(format):
    [page] = pages_of(document(format), {"max_items": 1}, pages="2")
    assert page.load().size == PAGES[1][0]
    whole = document(format)  # a PDF has the time of its making
    assert pages_of(whole, pages=2)[0].digest() == pages_of(whole)[1].digest()
    [first] = open_images(whole, MediaSettings(), every_page=False, pages="2-3")
    assert numbers_of([first.load()]) == [2] and "first of its 2 chosen pages" in first.warnings[0]


def test_a_plain_picture_is_one_page_which_the_setting_for_documents_leaves_alone():
    picture, file = Image.new("RGB", (8, 8)), io.BytesIO()
    picture.save(file, "PNG")
    assert chosen_pages(file, MediaSettings.of_engine({"image": {"pages": 2}}, None)).numbers == [1]
    for source in (picture, file):
        assert len(pages_of(source, pages=2)) == len(load_pages(source, 1)) == 1
        with pytest.raises(InputError, match="it has 1 page,"):
            load_pages(source, 2)


def test_load_pages_at_another_resolution():
    assert [page.size for page in load_pages(document("PDF"), "1-2", dpi=288)] == [(120, 80), (60, 100)]
