"""A document's pages in a prompt: choosing them, the warning of a family that reads one, and their text layer."""

import io

import pytest
from PIL import Image

from conformance import pack
from conformance.families import prompt_builder
from omnizoo import InputError
from omnizoo.prompt.messages import read_chat


def pdf_saying(*texts):
    """A page for each text. pdfium rebuilds the missing table of objects."""
    font = "<</Font<</F<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>>>>>"
    kids = " ".join(f"{3 + 2 * index} 0 R" for index in range(len(texts)))
    objects = ["<</Type/Catalog/Pages 2 0 R>>", f"<</Type/Pages/Count {len(texts)}/Kids[{kids}]>>"]
    for text in texts:
        lines = "".join(f"({line})' " for line in text.splitlines())
        stream, page = f"BT /F 6 Tf 7 TL 2 50 Td {lines}ET", "/Type/Page/Parent 2 0 R/MediaBox[0 0 56 56]"
        objects.append(f"<<{page}/Resources{font}/Contents {len(objects) + 2} 0 R>>")
        objects.append(f"<</Length {len(stream)}>>stream\n{stream}\nendstream")
    body = "".join(f"{number} 0 obj\n{each}\nendobj\n" for number, each in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer<</Root 1 0 R>>\n%%EOF".encode()


PDF = pdf_saying("one", "two", "a hyphen-\nated word")


@pytest.fixture(scope="module")
def builder():
    return prompt_builder(pack("glm-ocr").folder / "files")


def build(builder, *parts, **settings):
    content = [{"type": "image", **part} for part in parts]
    return builder.build(read_chat([{"role": "user", "content": content}], media_io_kwargs={"image": settings}))


def test_a_parts_pages_replace_the_settings(builder):
    prompt = build(builder, {"image": PDF, "pages": "3,1"}, {"image": PDF}, pages=2)
    assert prompt.text_layer() == "a hyphenated word\none\ntwo"


def test_a_uuid_names_the_pages_that_were_chosen(builder):
    first, second = (build(builder, {"image": PDF, "uuid": "paper", "pages": page}) for page in (1, 2))
    assert first.spans[0].item.key != second.spans[0].item.key and second.text_layer() == "two"
    assert build(builder, {"uuid": "paper", "pages": 2}).spans[0].item.key == second.spans[0].item.key


def test_only_an_image_has_pages(builder):
    with pytest.raises(InputError, match="key of this part 'pages'"):
        build(builder, {"type": "video", "video": b"?", "pages": 1})


def test_a_family_that_reads_one_page_warns_of_more(builder):
    assert not build(builder, {"image": PDF, "pages": 1}).warnings
    [warning] = build(builder, {"image": PDF}).warnings
    assert "the request has 3" in warning and "--per-page" in warning
    assert not build(prompt_builder(pack("glm-4.1v").folder / "files"), {"image": PDF}).warnings


def test_the_text_layer_is_bounded_and_never_in_the_prompt(builder):
    long, short = (build(builder, {"image": pdf_saying(*[text] * 9)}) for text in ("abcdefgh " * 3000, "x"))
    assert long.token_ids == short.token_ids
    assert short.text_layer().split() == ["x"] * 8
    assert 0 < len(long.text_layer()) <= 8 * 20_001


def test_a_text_layer_that_is_absent_or_cannot_be_read_is_empty(builder, tmp_path):
    Image.new("RGB", (56, 56)).save(scan := io.BytesIO(), "PDF")
    (path := tmp_path / "gone.pdf").write_bytes(PDF)
    prompts = [build(builder, {"image": source}) for source in (scan, Image.new("RGB", (56, 56)), path)]
    path.unlink()
    assert [prompt.text_layer() for prompt in prompts] == [""] * 3
