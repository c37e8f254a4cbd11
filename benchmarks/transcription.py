"""Whisper beside faster-whisper: the time, the words that are wrong, and the memory.

The folder has sound files of one rate, and labels.jsonl with the `audio` and the English `text` of each.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import soundfile
from huggingface_hub import snapshot_download

from benchmarks.entrants import AUTO, FLOAT32, INT8, Entrant
from benchmarks.inputs import SPEECH_MODEL
from benchmarks.process import OFFLINE_AND_QUIET, ROOT, BenchmarkError, isolation
from benchmarks.word_errors import word_error_rate
from omnizoo.cli.bench import count_cpus

JOBS = {
    "S1": "one at a time, greedy, in English, without timestamps",
    "S2": "the same in one call",
    "S3": "one at a time, by the defaults",
    "S4": "joined into one recording, by the defaults",
    "S5": "that recording ten times over",
}


class Job(NamedTuple):
    calls: list[list[str]]
    labels: list[str]
    is_plain: bool


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("transcription").add_argument
    add("--speech", type=Path, metavar="FOLDER", help="Measure Whisper on these recordings, after the workloads.")
    add("--speech-jobs", nargs="+", choices=JOBS, default=["S1", "S2", "S4"], help="Default: S1 S2 S4.")
    add("--speech-engines", nargs="+", metavar="NAME", help=", ".join(list_entrants("", Path())))
    add("--speech-repeats", type=int, default=1, metavar="N")
    add("--utterances", type=int, metavar="N", help="Take only the first so many.")


def list_entrants(model: str, peers: Path | None) -> dict[str, Entrant]:
    modes = {FLOAT32: {"dtype": "float32"}, AUTO: {}, INT8: {"quantization": "int8"}}
    entrants = [Entrant(name=name, module="omnizoo", settings={"model": model, **mode}) for name, mode in modes.items()]
    entrants += [
        Entrant(
            name=f"faster-whisper-{mode}",
            module="faster-whisper",
            settings={"model": peers / "models/whisper-ct2", "compute_type": mode, "cpu_threads": count_cpus()},
            python=peers / "whisper/bin/python",
        )
        for mode in ("float32", "int8")
        if peers
    ]
    return {entrant.name: entrant for entrant in entrants}


def make_jobs(folder: Path, count: int | None, names: list[str], scratch: Path) -> dict[str, Job]:
    rows = [json.loads(line) for line in (folder / "labels.jsonl").read_text(encoding="utf-8").splitlines()][:count]
    files, labels = [str(folder.absolute() / row["audio"]) for row in rows], [row["text"] for row in rows]
    alone = [[file] for file in files]
    jobs = {"S1": Job(alone, labels, True), "S2": Job([files], labels, True), "S3": Job(alone, labels, False)}
    for name, times in {"S4": 1, "S5": 10}.items():
        if name in names:
            path, first = scratch / f"{name}.flac", soundfile.info(files[0])
            with soundfile.SoundFile(path, "w", first.samplerate, first.channels) as joined:
                for file in files * times:
                    joined.write(soundfile.read(file)[0])
            jobs[name] = Job([[str(path)]], [" ".join(labels * times)], False)
    return {"warm-up": Job(alone[-1:], labels[-1:], True), **{name: jobs[name] for name in names}}


def run(entrant: Entrant, jobs: Path) -> dict[str, Any]:
    settings = json.dumps(entrant.settings, default=str)
    command = [*isolation(), entrant.python, "-m", "benchmarks.transcribers", entrant.module, settings, jobs]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=os.environ | OFFLINE_AND_QUIET)
    if done.returncode:
        raise BenchmarkError("\n".join([f"{entrant.name} failed.", *done.stderr.splitlines()[-15:]]))
    return json.loads(done.stdout.splitlines()[-1])


def measure(arguments: argparse.Namespace) -> str:
    """The report. Each engine has a process of its own, and they take turns."""
    peers = arguments.peers and arguments.peers.absolute()
    if not (peers and (model := peers / "models/whisper-hf").is_dir()):
        model = Path(snapshot_download(SPEECH_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    known = list_entrants(str(model), peers)
    names = arguments.speech_engines or [name for name in known if not known[name].missing]
    if lacking := [name for name in names if name not in known or known[name].missing]:
        raise BenchmarkError(f"There is no {lacking[0]} here. benchmarks/install_peers.py installs the peers.")
    runs: dict[str, list[dict[str, Any]]] = {name: [] for name in names}
    with tempfile.TemporaryDirectory() as scratch:
        jobs = make_jobs(arguments.speech, arguments.utterances, arguments.speech_jobs, Path(scratch))
        (file := Path(scratch, "jobs.json")).write_text(json.dumps({name: jobs[name]._asdict() for name in jobs}))
        for repeat in range(max(arguments.speech_repeats, 1)):
            for name in names[:: -1 if repeat % 2 else 1]:
                print(f"Transcribing with {name}", file=sys.stderr)
                runs[name].append(run(known[name], file))
    return report(runs, {name: jobs[name] for name in arguments.speech_jobs})


def report(runs: dict[str, list[dict[str, Any]]], jobs: dict[str, Job]) -> str:
    def cell(name: str, repeats: list[dict[str, Any]]) -> str:
        seconds, last = statistics.median(repeat[name]["seconds"] for repeat in repeats), repeats[-1][name]
        memory = f", {last['peak_bytes'] >> 20} MiB" if last["peak_bytes"] else ""
        return f"{seconds:.1f} s, {word_error_rate(jobs[name].labels, last['texts']):.1%}{memory}"

    rows = [["", *runs], ["---"] * (len(runs) + 1)]
    rows += [[f"{name}: {JOBS[name]}", *(cell(name, repeats) for repeats in runs.values())] for name in jobs]
    caption = f"{SPEECH_MODEL}: the median time, the words that are wrong, and the peak of memory so far."
    return "\n".join([caption, "", *(f"| {' | '.join(row)} |" for row in rows)])
