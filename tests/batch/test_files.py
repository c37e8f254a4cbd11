"""Reading inputs and resuming outputs, which need no engine."""

import csv
import io
import json
import pickle

import pytest

from omnizoo.batch.columns import Columns
from omnizoo.batch.inputs import BatchFile, MediaFiles
from omnizoo.batch.output import Output
from omnizoo.batch.records import Job, Question, Result
from omnizoo.types import InputError

ANSWERS = {"007": 'a "b",\r\nc\n', "é": "-x;=1", "@b": "é\n\n"}
JOBS = [Job(source=name) for name in ANSWERS]


def resume(path):
    """Returns the sources that had to be answered."""
    with Output(path, Columns(Question(prompt="What?")), {}) as output:
        output.plan(JOBS, retry_failed=False, redo_changed=False)
        jobs = list(output.remaining(JOBS))
        for job in jobs:
            output.write(Result(source=job.source, fingerprint=job.fingerprint(), answer=ANSWERS[job.source]))
        output.finish()
    return [job.source for job in jobs]


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_row_torn_at_any_byte_is_redone(tmp_path, monkeypatch, name):
    monkeypatch.setattr("os.fsync", lambda _: None)
    path = tmp_path / name
    resume(path)
    whole = path.read_bytes()
    for length in range(whole.index(b"\n") + 1, len(whole)):
        path.write_bytes(whole[:length])
        resume(path)
        assert path.read_bytes().rstrip() == whole.rstrip(), length


@pytest.mark.parametrize(("encoding", "delimiter"), [("cp1252", ";"), ("utf-8", ","), ("utf-16", "\t")])
def test_a_csv_that_a_spreadsheet_saved_resumes(tmp_path, encoding, delimiter):
    path, saved = tmp_path / "out.csv", io.StringIO()
    resume(path)
    header, first, second, _ = csv.reader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline=""))
    first[0], second[1] = "7", second[1].removeprefix("'")
    table = [[*header, "checked"], [*second, "yes"], [*first, ""]]
    csv.writer(saved, delimiter=delimiter, lineterminator="\n").writerows(table)
    path.write_bytes(saved.getvalue().rstrip("\n").encode(encoding))
    assert resume(path) == ["@b"]
    with path.open(encoding="utf-8-sig", newline="") as file:
        found = [(row["source"], row["answer"], row["checked"]) for row in csv.DictReader(file, delimiter=delimiter)]
    assert found == [("é", "'-x;=1", "yes"), ("7", ANSWERS["007"], ""), ("'@b", "é\n\n", "")]


@pytest.mark.parametrize(
    ("encoding", "heading", "notes"),
    [
        ("cp1252", "Prüfung", ["Müller, café", "„Gruß“"]),
        ("cp1252", "note", ["„Mit Gruß“", ""]),
        ("utf-8", "note", ["café", "\udcff"]),
    ],
)
def test_a_csv_without_a_byte_order_mark_keeps_its_text(tmp_path, encoding, heading, notes):
    def rows():
        with path.open(encoding="utf-8-sig", errors="surrogateescape", newline="") as file:
            return list(csv.DictReader(file))

    resume(path := tmp_path / "out.csv")
    edited = [row | {"source": "x", heading: note} for row, note in zip(rows(), notes, strict=False)]
    with path.open("w", encoding=encoding, errors="surrogateescape", newline="") as file:
        csv.writer(file).writerows([edited[0], *(row.values() for row in edited)])
    assert resume(path) == ["@b"]
    assert rows()[:2] == edited


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_a_resume_keeps_rows_to_the_byte_even_beside_a_stray_one(tmp_path, name):
    resume(path := tmp_path / name)
    whole = path.read_bytes()
    kept = whole[: whole.rindex(b"\n", 0, whole.index(b"@b")) + 1].replace(b"-x;", b"-x caf\xc3\xa9 \xff;")
    path.write_bytes(kept)
    assert resume(path) == ["@b"]
    assert path.read_bytes().startswith(kept)


def test_version_1_of_the_stored_format_opens_and_a_later_one_is_refused(tmp_path):
    path, settings = tmp_path / "out.jsonl", tmp_path / "out.jsonl.job"
    path.write_text('{"error": null, "fingerprint": "629f4cf9337b0d0c-6d9695b0f6f0de8c"}\n')
    settings.write_text('{"version": 1, "settings": {}}')
    assert resume(path) == ["é", "@b"]
    settings.write_text('{"version": 2}')
    with pytest.raises(InputError, match="later release"):
        resume(path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("ending", ["\r\n", "\r", "\n \n\n"])
def test_jsonl_reads_alike_however_it_was_saved(tmp_path, encoding, ending):
    lines = [json.dumps({"custom_id": name, "body": "é\u2028"}, ensure_ascii=False) for name in "ab"]
    (tmp_path / "in.jsonl").write_bytes(ending.join(lines).encode(encoding))
    jobs = list(BatchFile(str(tmp_path / "in.jsonl")))
    assert pickle.loads(pickle.dumps(jobs)) == [Job(source=name, custom_id=name, body="é\u2028") for name in "ab"]


def test_a_line_that_is_not_unicode_fails_alone(tmp_path):
    (tmp_path / "in.jsonl").write_bytes(b'{"custom_id": "\xe9"}\n{"custom_id": "b"}')
    assert [job.error for job in BatchFile(str(tmp_path / "in.jsonl"))] == [
        "Line 1 is not Unicode text. Save the file as UTF-8.",
        None,
    ]


def test_a_json_array_is_refused_whole(tmp_path):
    (tmp_path / "in.json").write_text(json.dumps([{"custom_id": "a"}], indent=2))
    with pytest.raises(InputError, match="JSON array"):
        BatchFile(str(tmp_path / "in.json"))


def test_a_glob_finds_each_kind_once(tmp_path):
    (tmp_path / "sub").mkdir()
    for name in ("a.pdf", "sub/b.MOV", "sub/c.m4a", "sub/Thumbs.db"):
        (tmp_path / name).touch()
    found = sorted((job.source, job.kind) for job in MediaFiles(f"{tmp_path}/**", []))
    assert found == [("a.pdf", "image"), ("sub/b.MOV", "video"), ("sub/c.m4a", "audio")]


def test_a_batch_file_that_shrinks_while_the_job_runs_is_an_error(tmp_path):
    (source := tmp_path / "in.jsonl").write_text('{"custom_id": "a", "body": {}}')
    jobs = BatchFile(str(source))
    with Output(tmp_path / "out.jsonl", Columns(None), {}) as output:
        output.plan(jobs, retry_failed=False, redo_changed=False)
        source.write_text("")
        assert list(output.remaining(jobs)) == []
        with pytest.raises(InputError, match="1 of its requests have no row"):
            output.finish()


def test_negative_text_is_guarded_and_a_manifests_number_is_not(tmp_path):
    job = Job(source="a")
    with Output(tmp_path / "out.csv", Columns(Question(), passed=["due", "note"]), {}) as output:
        output.write(
            Result(source="a", fingerprint=job.fingerprint(), answer="-5", columns={"due": "-5", "note": "-5+A1"})
        )
    assert "\na,-5,'-5+A1,'-5," in (tmp_path / "out.csv").read_text()


@pytest.mark.parametrize("name", ["out.csv", "out.jsonl"])
def test_answers_that_were_cut_are_counted_in_every_run(tmp_path, name):
    warnings = {"007": ["image 1 was shrunk."], "é": ["The token limit cut the answer short."], "@b": []}
    for _ in range(2):
        with Output(tmp_path / name, Columns(Question()), {}) as output:
            output.plan(JOBS, retry_failed=False, redo_changed=False)
            for job in output.remaining(JOBS):
                output.write(Result(source=job.source, fingerprint=job.fingerprint(), warnings=warnings[job.source]))
        assert (output.progress.answered, output.progress.incomplete) == (3, 1)
