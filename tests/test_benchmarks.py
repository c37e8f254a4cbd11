"""The peer benchmark's driver and report, on scripted engines."""

import json
import sys
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from benchmarks import chart, quality, report, sizes
from benchmarks.__main__ import Run, choose_entrants
from benchmarks.entrants import AUTO, INT8, NO_DRAFTS, Entrant, list_entrants, list_page_entrants
from benchmarks.pages import read_pages
from benchmarks.process import BenchmarkError
from benchmarks.published_sizes import write_published_size
from benchmarks.results import Results
from PIL import Image

from conformance import pack

# Stands for an engine's Python. It logs its calls, and says that they took as long as its settings give.
WORKER = """
import json, sys, time
settings = json.loads(sys.argv[-1])
print(json.dumps({"version": "1", "precision": "float32", "settings": ""}), flush=True)
for line in sys.stdin:
    call, now = json.loads(line), time.time()
    with open(settings["log"], "a") as log:
        log.write(line)
    count, length = len(call["prompts"]), call["num_new_tokens"]
    reply = {
        "prompt_lengths": [call["num_prompt_tokens"] or 900] * count,
        "answer_lengths": [min(length, settings["length"]) if call["is_page"] else length] * count,
        "start_time": now,
        "first_token_time": now + 1,
        "end_time": now + settings["pdf" if call["pdf"] else "scan"],
        "peak_bytes": 1 << 20,
    }
    print(json.dumps(reply), flush=True)
"""


@pytest.fixture
def scripted(tmp_path):
    python = tmp_path / "python"
    python.write_text(f"#!{sys.executable} -S{WORKER}")
    python.chmod(0o755)

    def entrant(name, scan=2, pdf=None, length=50, **options):
        settings = {"log": str(tmp_path / name), "scan": scan, "pdf": pdf, "length": length}
        return Entrant(name=name, module="", settings=settings, python=python, **options)

    return entrant


@pytest.fixture
def pages(tmp_path):
    files = [tmp_path / "a.pdf", tmp_path / "b.pdf"]
    for file in files:
        Image.new("RGB", (30, 40)).save(file, save_all=True, append_images=[Image.new("RGB", (9, 9))])
    return read_pages(files, 100, tmp_path)


def rows_of(results):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in report.write(results).splitlines()]


def test_pages_are_compared_with_the_right_peer_and_unequal_work_shows(scripted, pages, tmp_path):
    entrants = [
        scripted(AUTO, scan=5, pdf=3),
        scripted(INT8, scan=4, pdf=2, is_quantised=True),
        scripted("exact", scan=12),
        scripted("rounded", scan=8, length=5000, is_quantised=True),
        scripted(NO_DRAFTS, pdf=7),
    ]
    Run(tmp_path, tmp_path / "run.json").measure_pages(entrants, pages, repeats=2)
    results = Results.load(tmp_path / "run.json")
    rows = rows_of(results)
    start = rows.index([f"**{AUTO}** / the best unquantised peer", "4.00", "2.40"])
    assert rows[start + 1 : start + 6] == [
        ["that peer", "exact", "exact"],
        ["target", "3.3, met", "2.5, missed"],
        [f"**{INT8}** / the best of all peers", "4.00", "2.00"],
        ["that peer", "rounded", "rounded"],
        ["target", "5.0, missed", "-"],
    ]
    assert ["exact", "float32", "24.0", "24.0"] in rows and ["exact", "900 + 50", "900 + 50"] in rows
    assert ["rounded", "900 + 100, cut off", "900 + 100, cut off"] in rows
    assert ["a", "2.00", "6.00", "3.00"] in rows
    drawn = set(ElementTree.fromstring(chart.draw(results)).itertext())
    assert {"W7 pages as PDF", "W7 pages as scans", "24.0"} <= drawn and NO_DRAFTS not in str(drawn)

    _warm_up, *calls = map(json.loads, (tmp_path / "exact").read_text().splitlines())
    assert [call["num_new_tokens"] for call in calls] == [4, 100, 100] * 2  # each turn begins with an untimed call
    del calls[::3]
    assert [call["images"] for call in calls] == [page.as_scan.images for page in pages] * 2
    assert Image.open(calls[0]["images"][0]).size == (60, 80)


def test_every_engine_repeats_its_start_and_one_that_fails_costs_only_itself(scripted, pages, tmp_path):
    first, second = Run(tmp_path, None), Run(tmp_path, None)
    first.measure_workloads([replace(scripted("broken"), settings={}), scripted("peer")], {"W5": 3, "W6": 1})
    second.measure_pages([scripted("peer")], pages, repeats=1)
    second.results.merge(first.results)
    broken, peer = (second.results.records[name] for name in ("broken", "peer"))
    assert broken.failure and not broken.samples
    counts = {label[:2]: len(values) for label, values in peer.samples.items()}
    assert counts == {"W5": 3, "W6": 1, "W7": 1} and len(peer.conversions) == 2


def test_slow_engines_convert_pages_only_when_named():
    def chosen(names, known):
        return [entrant.name for entrant in choose_entrants(names, known)][3:]

    assert chosen(["default"], list_entrants("", None)) == ["transformers"]
    assert chosen(["default"], list_page_entrants("", None)) == []
    assert chosen(["default", NO_DRAFTS], list_page_entrants("", None)) == [NO_DRAFTS]


def test_a_folder_without_the_documents_is_refused(tmp_path):
    with pytest.raises(BenchmarkError, match=r"--pages cannot use .*pg9\.pdf"):
        read_pages([tmp_path], 100, tmp_path)


def test_published_sizes_are_compared_with_the_best_peer_on_the_same_new_pictures(scripted, tmp_path):
    checkpoint = write_published_size("qwen2-vl", tmp_path / "qwen2-vl-2b")
    names = [sizes.title(checkpoint.name, 8, engine) for engine in sizes.ENGINES]
    entrants = [scripted(name, scan=seconds) for name, seconds in zip(names, (2, 5, 3), strict=True)]
    sizes.SizesRun(tmp_path, tmp_path / "run.json").measure_contest(checkpoint, entrants, repeats=2)
    lines = sizes.write(Results.load(tmp_path / "run.json")).splitlines()
    assert [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines[2:4]] == [
        ["qwen2-vl-2b", "8", "First token, s", "1.00", "1.00", "1.00", "1.00"],
        ["qwen2-vl-2b", "8", "Decode, tokens/s", "127", "31.8", "63.5", "2.00"],
    ]
    assert len({(tmp_path / name).read_text() for name in names}) == 1
    warm_up, _, first, _, second = map(json.loads, (tmp_path / names[0]).read_text().splitlines())
    assert first["images"] != second["images"] and Image.open(first["images"][0]).size == (1024, 768)
    assert first["num_prompt_tokens"] - warm_up["num_prompt_tokens"] == 37 * 27 - 9 * 9


def test_quality_is_measured_along_the_tokens_that_it_forces():
    question = quality.Question(Image.new("RGB", (56, 56), "teal"), "What is this?", 3)
    with pack("qwen2-vl").llm(speculative_config=False) as llm:
        free, forced = quality.ask(llm, question), quality.ask(llm, question, [70, 71, 72])
    assert free["logits"].argmax(1).tolist() == free["tokens"] != forced["tokens"] == [70, 71, 72]
    assert [a.equal(b) for a, b in zip(free["logits"], forced["logits"], strict=True)] == [True, False, False]
