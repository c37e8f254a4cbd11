"""A transcribing engine's own process: python -m benchmarks.transcribers ENGINE SETTINGS JOBS. It prints JSON."""

import json
import sys
import time
from pathlib import Path
from typing import Any


class Omnizoo:
    def __init__(self, **options: Any) -> None:
        from omnizoo import LLM

        self._llm = LLM(device="cpu", **options)

    def transcribe(self, files: list[str], is_plain: bool) -> list[str]:
        """A plain job is greedy, in English, and without timestamps. Others take the defaults."""
        options = {"language": "en", "temperature": [0], "timestamps": False} if is_plain else {}
        return [result.text for result in self._llm.transcribe(files, use_tqdm=False, **options)]


class FasterWhisper:
    def __init__(self, model: str, **options: Any) -> None:
        from faster_whisper import WhisperModel

        self._model = WhisperModel(model, device="cpu", **options)

    def transcribe(self, files: list[str], is_plain: bool) -> list[str]:
        """By default it searches five beams, which is more work than omnizoo's."""
        options = {"beam_size": 1, "best_of": 1}
        options |= {"language": "en", "temperature": 0, "without_timestamps": True} if is_plain else {}
        return ["".join(segment.text for segment in self._model.transcribe(file, **options)[0]) for file in files]


def peak_bytes() -> int | None:
    """The sum of this process's peak and its children's. None where the system does not say."""
    children = [pid for path in Path("/proc/self/task").glob("*/children") for pid in path.read_text().split()]
    statuses = [path.read_text() for pid in ("self", *children) if (path := Path(f"/proc/{pid}/status")).exists()]
    return sum(int(text.partition("VmHWM:")[2].split()[0]) << 10 for text in statuses if "VmHWM:" in text) or None


def main(name: str, settings: str, jobs: str) -> None:
    engine = {"omnizoo": Omnizoo, "faster-whisper": FasterWhisper}[name](**json.loads(settings))
    results = {}
    for label, job in json.loads(Path(jobs).read_text(encoding="utf-8")).items():
        start = time.perf_counter()
        texts = [text for files in job["calls"] for text in engine.transcribe(files, job["is_plain"])]
        results[label] = {"seconds": time.perf_counter() - start, "texts": texts, "peak_bytes": peak_bytes()}
    print(json.dumps(results))


if __name__ == "__main__":
    main(*sys.argv[1:])
