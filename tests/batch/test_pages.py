"""Jobs page by page, and folders of Markdown."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import PIL.Image
import pytest

from conformance import MEDIA
from omnizoo.batch import runner
from omnizoo.batch.columns import Columns
from omnizoo.batch.markdown import MarkdownFolder
from omnizoo.batch.records import Job, Question, Result
from omnizoo.plugin import DocumentFormat
from omnizoo.types import InputError


def rows(name):
    return [json.loads(line) for line in Path(name).read_text(encoding="utf-8").splitlines()]


def write_book(path, colours):
    first, *rest = [PIL.Image.new("RGB", (56, 56 + 28 * n), colour) for n, colour in enumerate(colours)]
    first.save(path, save_all=True, append_images=rest)
    return [first, *rest]


def convert(folder, pages, failing=(), stop_after=None, retry_failed=False):
    """Stands in for the engine, and answers last page first. Returns the files, and how many pages it was asked."""
    jobs = [Job(source=source, page=page) for source, count in pages.items() for page in range(1, count + 1)]
    with MarkdownFolder(folder, Columns(Question(per_page=True)), {}) as output:
        output.plan(jobs, retry_failed=retry_failed, redo_changed=False)
        asked = list(output.remaining(jobs))[::-1][:stop_after]
        for job in asked:
            outcome = {"error": "It\nbroke."} if job.page in failing else {"answer": f"{job.source} {job.page}"}
            output.write(Result(source=job.source, page=job.page, fingerprint=job.fingerprint(), **outcome))
        if stop_after is None:
            output.finish()
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.md")}, len(asked)


def test_each_page_has_the_row_of_that_picture_alone_and_resumes_alone(batch, tmp_path):
    (tmp_path / "scans").mkdir()
    for number, page in enumerate(write_book("scans/book.tif", ["red", "green", "blue"]), 1):
        page.save(f"scans/{number}.png")
    Path("scans/torn.pdf").write_text("%PDF-")
    command = ("-i", "scans", "-o", "out.jsonl", "--prompt", "What?", "--per-page", "--ordered")
    assert batch(*command).status == 3
    found = rows("out.jsonl")
    places = [(f"{n}.png", 1) for n in (1, 2, 3)] + [("book.tif", n) for n in (1, 2, 3)] + [("torn.pdf", None)]
    assert [(row["source"], row["page"]) for row in found] == places
    seen = [(row["answer"], row["prompt_tokens"]) for row in found]
    assert seen[:3] == seen[3:6] and len(set(seen[:3])) == 3

    kept = [row | {"answer": "checked"} for row in found]
    Path("out.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in kept[:4] + kept[5:]))
    batch(*command)
    assert rows("out.jsonl") == [*kept[:4], found[4], *kept[5:]]

    write_book("scans/book.tif", ["red"])
    assert "'book.tif' has changed" in batch(*command).stderr
    batch(*command, "--redo-changed")
    assert [row["page"] for row in rows("out.jsonl") if row["source"] == "book.tif"] == [1]


def test_pages_past_the_end_get_one_warning_for_each_file(batch):
    write_book("long.tif", ["red"] * 4)
    write_book("short.tif", ["red"] * 3)
    files = ("-i", "long.tif", "-i", "short.tif", "-o", "out.jsonl")
    batch(*files, "--prompt", "What?", "--per-page", "--ordered", "--media-io-kwargs.image.pages", "2-4")
    warned = [(row["source"], row["page"]) for row in rows("out.jsonl") if "it has 3 pages" in str(row["warnings"])]
    assert (len(rows("out.jsonl")), warned) == (5, [("short.tif", 2)])


def test_a_document_family_gives_the_prompt_and_the_markdown(batch, tmp_path, monkeypatch):
    def as_reader(self, front, *rest, start=runner.BatchRunner.__init__):
        document = DocumentFormat(prompt="Read.", to_markdown=lambda answer: f"# {answer}")
        front.config = replace(front.config, family=replace(front.config.family, document_format=document))
        start(self, front, *rest)

    (tmp_path / "papers").mkdir()
    write_book("papers/a.pdf", ["red", "green"])
    shutil.copy(MEDIA / "tiny.png", "papers/b.png")
    Path("papers/torn.pdf").write_text("%PDF-")
    command = ("-i", "papers", "-o", "markdown", "--format", "md")
    assert "no prompt of its own" in batch(*command).stderr
    assert "no place for" in batch(*command, "--confidence").stderr
    assert "Name a folder" in batch(*command, "-o", "a.md").stderr
    batch("-i", "papers/a.pdf", "-o", "out.jsonl", "--prompt", "Read.", "--per-page", "--ordered")
    monkeypatch.setattr(runner.BatchRunner, "__init__", as_reader)
    done = batch(*command)
    assert (done.status, "torn.pdf: Its pages cannot be listed" in done.stderr) == (3, True)
    assert sorted(path.name for path in Path("markdown").glob("*.md")) == ["a.md", "b.md"]
    assert "3 of the 3 answers may lack their end" in done.stderr
    cut = "> **omnizoo:** Page {page}: The token limit cut the answer short."
    pages = [f"# {row['answer']}".strip("\n") + f"\n\n{cut.format(**row)}" for row in rows("out.jsonl")]
    assert Path("markdown/a.md").read_bytes().decode() == "\n\n".join(pages) + "\n"


def test_a_file_comes_when_its_pages_are_done_and_marks_those_that_failed(tmp_path):
    pages = {"a.pdf": 3, "deep/b.pdf": 1}
    assert convert(tmp_path, pages, stop_after=2) == ({"deep/b.md": "deep/b.pdf 1\n"}, 2)
    files, asked = convert(tmp_path, pages, failing=[2])
    assert (files["a.md"], asked) == ("a.pdf 1\n\n> **omnizoo:** Page 2 is missing: It broke.\n\na.pdf 3\n", 2)
    files, asked = convert(tmp_path, pages, retry_failed=True)
    assert (files["a.md"], asked) == ("a.pdf 1\n\na.pdf 2\n\na.pdf 3\n", 1)
    (tmp_path / "a.md").unlink()
    assert convert(tmp_path, pages) == (files, 0)


def test_names_differ_stay_in_the_folder_and_last(tmp_path):
    first = {"a.pdf": "a.md", "b.pdf": "b.pdf.md", "b.png": "b.png.md", "B.PDF": "B.PDF.2.md", "../c.v2.pdf": "c.v2.md"}
    for names in (first, {"a.png": "a.png.md", "/x/d.pdf": "d.md", **first}):
        files, _ = convert(tmp_path, dict.fromkeys(names, 1))
        assert files == {name: f"{source} 1\n" for source, name in names.items()}


def test_the_users_files_and_edits_are_never_replaced(tmp_path):
    (path := tmp_path / "a.md").write_text("mine")
    with pytest.raises(InputError, match="was not written by this job"):
        convert(tmp_path, {"a.pdf": 2})
    path.rename(tmp_path / "notes.txt")
    convert(tmp_path, {"a.pdf": 2}, failing=[2])
    path.write_text("mended")
    assert convert(tmp_path, {"a.pdf": 2}) == ({"a.md": "mended"}, 0)
    with pytest.raises(InputError, match="has been edited"):
        convert(tmp_path, {"a.pdf": 2}, retry_failed=True)
    assert path.read_text() == "mended"
