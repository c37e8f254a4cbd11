"""Transcribing with a chat model that hears: a piece at a time, each cut where it is quietest."""

from collections.abc import Iterator

from omnizoo.plugin import Attempt, Passage, TranscriptionPrompts, TranscriptionTask
from omnizoo.transcription.levels import is_steady, quietest_place
from omnizoo.transcription.recording import OpenRecording

_TOKENS_A_SECOND = 20
_LEAST_TOKENS = 64


def passages_by_chat(
    recording: OpenRecording, task: TranscriptionTask, prompts: TranscriptionPrompts, language: str | None, most: int
) -> Iterator[Passage]:
    """`language` is a name, and a piece has at `most` so many samples."""
    text = prompts.transcribe_language if language else prompts.transcribe
    text = (prompts.translate or "" if task.translates else text).replace("{language}", language or "its language")
    start, rate = 0, recording.sample_rate
    while start < recording.num_samples:
        window, left = recording.move_to(start, start + most), recording.num_samples - start
        length = left
        if left > most:  # cut in the window's last third, and early enough for the rest to be heard
            first = 2 * most // 3
            length = max(first + quietest_place(window[first : left - most // 6], rate), 1)
        if is_steady(window[:length], rate):  # asked about nothing, a model makes something up
            yield Passage(stop=(start := start + length))
            continue
        for temperature in task.temperatures:
            max_tokens = max(_TOKENS_A_SECOND * length // rate, _LEAST_TOKENS)
            attempt = recording.ask(text, prompts.audio_first, length, temperature, max_tokens)
            if not (attempt.is_cut or attempt.loops):
                break
        words, warnings = attempt.text.strip(), _doubts(attempt, start / rate, (start + length) / rate)
        yield Passage(stop=(start := start + length), text=words and f" {words}", warnings=warnings)


def _doubts(attempt: Attempt, start: float, end: float) -> list[str]:
    fault = "repeats itself" if attempt.loops else "was cut off" if attempt.is_cut else None
    return [f"The text for {start:.1f} to {end:.1f} s {fault} at every temperature. Check it."] if fault else []
