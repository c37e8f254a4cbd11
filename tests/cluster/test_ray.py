import os

import pytest

from conformance import MEDIA, pack
from omnizoo.cli import main
from omnizoo.cluster import Replicas
from omnizoo.engine_args import EngineArgs
from omnizoo.types import InputError
from serve.recordings import whisper


@pytest.mark.skipif(not os.environ.get("OMNIZOO_TEST_RAY"), reason="takes a minute; set OMNIZOO_TEST_RAY=1")
def test_a_resumed_batch_with_a_killed_replica_equals_one_run_alone(scenario):
    scenario("batch")


@pytest.mark.skipif(not os.environ.get("OMNIZOO_TEST_RAY"), reason="takes a minute; set OMNIZOO_TEST_RAY=1")
def test_a_manifest_by_page_and_as_markdown_equals_one_run_alone(scenario):
    scenario("pages")


@pytest.mark.skipif(not os.environ.get("OMNIZOO_TEST_RAY"), reason="takes a minute; set OMNIZOO_TEST_RAY=1")
def test_a_replica_transcribes_uploads_and_batches(scenario, tmp_path):
    (tmp_path / "whisper").symlink_to(whisper())
    scenario("transcribe")


def test_two_replicas_serve_with_guards_streams_aborts_and_affinity(scenario):
    scenario("serve")


@pytest.mark.parametrize(
    ("options", "count", "machines", "cpus_and_gpus"),
    [
        ({}, 2, [{"CPU": 16}], (8, 0)),
        ({}, 3, [{"CPU": 16}, {"CPU": 16}], (8, 0)),
        ({"tensor_parallel_size": 2}, 4, [{"CPU": 4}, {"CPU": 64, "GPU": 8}], (16, 2)),
        ({"device": "cpu"}, 1, [{"CPU": 8, "GPU": 1}], (8, 0)),
    ],
)
def test_replicas_divide_the_machines(options, count, machines, cpus_and_gpus):
    replicas = Replicas.fit(EngineArgs("any", **options), count, machines)
    assert (replicas.cpus, replicas.gpus) == cpus_and_gpus


def test_a_replica_cannot_span_machines():
    with pytest.raises(InputError, match="2 GPUs of one machine"):
        Replicas.fit(EngineArgs("any", tensor_parallel_size=2), 1, [{"CPU": 8, "GPU": 1}] * 2)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--replicas", "2"], "goes with --ray"),
        (["--ray", "--replicas", "0"], "at least 1"),
        (["--ray", "a-model"], "HOST:PORT"),
        (["--schema", '{"type": "nonsense"}'], "cannot be enforced"),
    ],
)
def test_a_bad_flag_stops_the_job_before_any_row(words, message, tmp_path, capsys):
    job = ["-i", str(MEDIA / "tiny.png"), "-o", str(tmp_path / "out.csv"), "--prompt", "What?"]
    assert main(["batch", str(pack("qwen2-vl").model), *job, *words]) == 1
    assert message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
