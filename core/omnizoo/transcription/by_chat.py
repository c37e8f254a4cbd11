"""Transcribing with a chat model that hears: a piece at a time, each cut where it is quietest."""

from collections.abc import Iterator

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from omnizoo.plugin import Attempt, Passage, TranscriptionPrompts, TranscriptionTask
from omnizoo.transcription.recording import OpenRecording

_TOKENS_A_SECOND = 20
_LEAST_TOKENS = 64
_PAUSE_SECONDS = 0.2
_SILENCE = 1e-3
"""Of full scale. Asked about nothing, a chat model makes something up."""


def passages_by_chat(
    recording: OpenRecording, task: TranscriptionTask, prompts: TranscriptionPrompts, language: str | None, most: int
) -> Iterator[Passage]:
    """`language` is a name, and a piece has at `most` so many samples."""
    text = prompts.transcribe_language if language else prompts.transcribe
    text = (prompts.translate or "" if task.translates else text).replace("{language}", language or "its language")
    start, rate = 0, recording.sample_rate
    while start < recording.num_samples:
        window, left = recording.move_to(start, start + most), recording.num_samples - start
        # In the window's last third, and early enough for the rest to be heard.
        length = left if left <= most else _quietest(window, 2 * most // 3, min(most, left - most // 6), rate)
        if np.ptp(window[:length]) < _SILENCE:
            yield Passage(stop=(start := start + length))
            continue
        for temperature in task.temperatures:
            max_tokens = max(_TOKENS_A_SECOND * length // rate, _LEAST_TOKENS)
            attempt = recording.ask(text, prompts.audio_first, length, temperature, max_tokens)
            if not (attempt.is_cut or attempt.loops):
                break
        words, warnings = attempt.text.strip(), _doubts(attempt, start / rate, (start + length) / rate)
        yield Passage(stop=(start := start + length), text=words and f" {words}", warnings=warnings)


def _quietest(samples: NDArray[np.float32], start: int, stop: int, rate: int) -> int:
    """The middle of the quietest pause between the two."""
    width = max(min(int(_PAUSE_SECONDS * rate), stop - start), 1)
    hop = max(width // 10, 1)
    pauses = sliding_window_view(samples[start : max(stop, start + 1)], width)[::hop]
    return max(start + int(pauses.var(axis=1).argmin()) * hop + width // 2, 1)


def _doubts(attempt: Attempt, start: float, end: float) -> list[str]:
    fault = "repeats itself" if attempt.loops else "was cut off" if attempt.is_cut else None
    return [f"The text for {start:.1f} to {end:.1f} s {fault} at every temperature. Check it."] if fault else []
