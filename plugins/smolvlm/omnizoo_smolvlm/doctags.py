"""DocTags, the markup in which granite-docling and SmolDocling write a page down."""

import re

from omnizoo.plugin import Checkpoint, DocumentFormat, InputError

ROOT = "<doctag>"
_CELLS = ("<fcel>", "<ecel>", "<lcel>", "<ucel>", "<xcel>", "<ched>", "<rhed>", "<srow>")
_CELL = re.compile("|".join(_CELLS))
_GRID = re.compile(rf"(?:{_CELL.pattern}).*?(?=<caption>|<footnote>|</otsl>|</chart>|</picture>|\Z)", re.DOTALL)
_LACKS_TEXT = re.compile(rf"<(?:fcel|ched|rhed|srow)>\s*(?={_CELL.pattern}|<nl>)")
_LIST_OR_LOOSE_ITEMS = re.compile(r"<(\w+_list)>.*?</\1>|(?P<loose>(?:<list_item>.*?</list_item>\s*)+)", re.DOTALL)
# The tags that come in pairs. Locations, cells and classes stand alone.
_PAIRED = re.compile(
    r"<(/?)(title|section_header_level_\d|text|caption|footnote|page_header|page_footer|formula|code|picture|chart|otsl"
    r"|(?:un)?ordered_list|list_item|inline|checkbox_(?:un)?selected|key_value_region)>"
)
# Any tag, or a picture's start together with its classes, which may have any name.
_TAG = re.compile(
    rf"<(?:picture|chart)>(?:<(?!caption>|fcel>|ched>|text>)\w+>)*|{_PAIRED.pattern}|{_CELL.pattern}|<_[^<>\s]+_>"
    r"|</?(?:doctag|nl|page_break|paragraph|reference|form|smiles|(?:loc|key|value|link)_\d+)>"
)
# docling-core takes the likes of a<b, <0.05 and <vector> for tags. Two noncharacters stand in for them meanwhile.
_HIDDEN, _SHOWN = {"<": "\ufdd0", ">": "\ufdd1"}, str.maketrans("\ufdd0\ufdd1", "<>")
_TAG_OR_ANGLE = re.compile(rf"{_TAG.pattern}|[<>]")


def document_format(checkpoint: Checkpoint) -> DocumentFormat | None:
    """Only the vocabulary tells such a model from Idefics3. Searching its file is much quicker than loading it."""
    files = checkpoint.tokenizer_files
    if not any(
        files.can_open(name) and ROOT in files.text(name) for name in ("tokenizer_config.json", "tokenizer.json")
    ):
        return None
    return DocumentFormat(prompt="Convert this page to docling.", to_markdown=to_markdown, table_marks=_CELLS)


def to_markdown(answer: str) -> str:
    try:
        from docling_core.types.doc import DocItemLabel, DoclingDocument, DocTagsDocument  # type: ignore[attr-defined]
    except ImportError as error:
        raise InputError(
            f"Turning DocTags into Markdown needs docling-core ({error}). "
            "In a clone of omnizoo: pip install './plugins/smolvlm[markdown]'"
        ) from None
    answer = re.sub(r"</doctag>$|<[/\w]*$", "", answer)  # the end, or a tag that was cut
    answer = _TAG_OR_ANGLE.sub(
        lambda found: _HIDDEN.get(found[0], found[0]), answer.replace("document_index>", "otsl>")
    )
    mended = _LIST_OR_LOOSE_ITEMS.sub(_as_list, _GRID.sub(_rectangular, _closed(answer)))
    try:
        page = DoclingDocument.load_from_doctags(DocTagsDocument.from_doctags_and_image_pairs([mended], None))
        cells = [cell for table in page.tables for cell in table.data.table_cells]
        kept = "\0".join([page.export_to_markdown(), *(item.text for item in page.texts), *(c.text for c in cells)])
        # It drops text that is in no element, or in one that it does not expect there. That goes at the page's end.
        for text in map(str.strip, re.split(r"<[^>]*>", answer)):
            if text not in kept:
                page.add_text(DocItemLabel.TEXT, text)
        for item in page.texts:
            item.text = item.text.translate(_SHOWN)
        return page.export_to_markdown().translate(_SHOWN)
    except Exception as error:  # it has no error of its own
        raise InputError(
            f"The answer's DocTags are malformed ({type(error).__name__}: {error}). Try the page at another dpi."
        ) from None


def _closed(answer: str) -> str:
    """docling-core empties an element that has no end, such as a long table in an answer that was cut."""
    still_open: list[str] = []
    for is_end, name in _PAIRED.findall(answer):
        if not is_end:
            still_open.append(name)
        elif name in still_open:
            del still_open[still_open.index(name) :]
    return answer + "".join(f"</{name}>" for name in reversed(still_open))


def _rectangular(grid: re.Match[str]) -> str:
    """docling-core fails on a short row below a merged cell, and takes the next tag for the text of an empty cell."""
    rows = [(row, count) for row in grid[0].split("<nl>") if (count := len(_CELL.findall(row)))]
    width = max(count for _, count in rows)
    return _LACKS_TEXT.sub("<ecel>", "".join(row + "<ecel>" * (width - count) + "<nl>" for row, count in rows))


def _as_list(found: re.Match[str]) -> str:
    """docling-core drops items that are in no list."""
    return f"<unordered_list>{found[0]}</unordered_list>" if found["loose"] else found[0]
