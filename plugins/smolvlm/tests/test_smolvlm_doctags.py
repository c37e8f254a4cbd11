"""DocTags become Markdown, even where the answer was cut."""

import re
import sys
from types import SimpleNamespace

import pytest

from omnizoo import InputError
from omnizoo.checkpoint import Files
from omnizoo_smolvlm.doctags import document_format, to_markdown

AT = "<loc_10><loc_20><loc_300><loc_40>"
PAGE = (
    f"<doctag><section_header_level_1>{AT}Fruit</section_header_level_1>\n"
    f"<unordered_list><list_item>{AT}ripe</list_item>\n<list_item>{AT}sweet</list_item>\n</unordered_list>\n"
    f"<otsl>{AT}<ched>kind<ched>price<nl><fcel>apple<fcel>3<nl><fcel>pear<ucel><nl><fcel>plum<ecel><nl>"
    f"<caption>{AT}Prices</caption></otsl>\n<text>{AT}Enjoy</text>\n</doctag>"
)


def test_a_page():
    lines = [re.sub(r"\s+", " ", line) for line in to_markdown(PAGE).splitlines() if re.search(r"\w", line)]
    table = ["| kind | price |", "| apple | 3 |", "| pear | 3 |", "| plum | |"]
    assert lines == ["## Fruit", "- ripe", "- sweet", "Prices", *table, "Enjoy"]


def test_an_answer_that_was_cut_keeps_all_its_words_and_no_tag():
    for end in re.finditer(r"(?=<)|(?<=<..)", PAGE):
        answer = PAGE[: end.start()]
        words = re.sub(r"<[^>]*>?", " ", answer).split()
        assert set(re.findall(r"\w+", to_markdown(answer))) == set(words), answer


def test_text_outside_its_element_is_kept():
    assert to_markdown(f"<doctag><list_item>{AT}one</list_item>\n<list_item>{AT}two") == "- one\n- two"
    assert to_markdown(f"{AT}E = mc^2") == "E = mc^2"
    assert to_markdown(f"<text>{AT}one</text>\ntwo\n<reference>{AT}three</reference>") == "one\n\ntwo\n\nthree"


@pytest.mark.parametrize(
    ("answer", "markdown"),
    [
        (f"<text>{AT}Write to <ann@x.org></text>", "Write to &lt;ann@x.org&gt;"),
        (f"<code>{AT}<_C++_>#include <vector></code>", "``` #include <vector> ```"),
        (f"<formula>{AT}a<b, c>d</formula>", "$$a<b, c>d$$"),
        (f"<otsl>{AT}<ched>p<ched>n<nl><fcel><0.05<fcel>>10<nl></otsl>", "| p | n | ||| | <0.05 | >10 |"),
        (f"<document_index>{AT}<fcel>Preface<fcel>v<nl></document_index>", "| Preface | v | |||"),
        (f"<picture>{AT}<other><caption>{AT}x<y</caption></picture>", "x&lt;y <!-- image --> Other"),
        (f"<page_header>{AT}Journal</page_header><text>{AT}Body</text>", "Body"),
    ],
)
def test_what_is_no_tag_stays(answer, markdown):
    assert " ".join(re.sub("-{3,}", "", to_markdown(f"<doctag>{answer}</doctag>")).split()) == markdown


def test_a_missing_extra_is_named_before_there_is_an_answer(monkeypatch):
    monkeypatch.setitem(sys.modules, "docling_core.types.doc", None)
    with pytest.raises(InputError, match=r"pip install './plugins/smolvlm\[markdown\]'"):
        to_markdown("")


@pytest.mark.parametrize(("name", "token"), [("granite-docling", "<image>"), ("mine", "<doctag>")])
def test_the_vocabulary_decides_and_not_the_name(tmp_path, name, token):
    (tmp_path / "tokenizer.json").write_text(f'{{"added_tokens": [{{"content": "{token}"}}]}}')
    found = document_format(SimpleNamespace(tokenizer_files=Files(name, tmp_path)))
    assert (found and found.prompt) == ("Convert this page to docling." if name == "mine" else None)
