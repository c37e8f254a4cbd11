"""Following a recording to its end: on the caller's thread, for an event loop, or many at once."""

from collections.abc import AsyncGenerator, Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, as_completed
from dataclasses import replace
from typing import Any, TypeVar

from omnizoo.frontend import Frontend
from omnizoo.outputs import Transcription
from omnizoo.plugin import Passage, Transcriber, TranscriptionTask
from omnizoo.transcription.by_chat import passages_by_chat
from omnizoo.transcription.order import Order
from omnizoo.transcription.recording import OpenRecording
from omnizoo.types import EngineError
from omnizoo.work import current_work, off_loop, on_threads

T = TypeVar("T")

_MOST_AT_ONCE = 64
"""Each has a thread and a window of samples, and its place in a media worker."""


def transcribe(
    front: Frontend, source: Any, order: Order, watch: Callable[[Transcription], object] | None = None
) -> Transcription:
    """`watch` is shown it as it grows."""
    for result in _growing(front, source, order):
        if watch:
            watch(result)
    return result


async def stream(front: Frontend, source: Any, order: Order) -> AsyncGenerator[Transcription, None]:
    """The first has only the duration. Between two of them nothing runs, and the engine holds nothing."""
    results = _growing(front, source, order)
    while not (result := await off_loop(next, results)).finished:
        yield result
    yield result


def in_threads(front: Frontend, calls: Sequence[Callable[[], T]]) -> Generator[tuple[int, Future[T]], None, None]:
    """Each call's index and outcome, as it ends. Closing the iterator cancels the rest."""
    with on_threads(calls, min(front.config.args.max_num_seqs, _MOST_AT_ONCE), "omnizoo-transcribe") as futures:
        places = {future: index for index, future in enumerate(futures)}
        yield from ((places[future], future) for future in as_completed(futures))


def _growing(front: Frontend, source: Any, order: Order) -> Iterator[Transcription]:
    task = order.task_for(front.config.family, front.abilities)
    front.variant(order.lora_request)  # refuses a bad one before any result
    current_work().priority = order.priority
    recording = OpenRecording(front, source, order)
    passages, rate = _passages(front, recording, task), recording.sample_rate
    result = Transcription(
        language=task.language, duration=recording.num_samples / rate, warnings=[*recording.warnings]
    )
    yield result
    while not result.finished:
        current_work().priority = order.priority
        passage = _next_passage(passages, recording)
        result = replace(
            result,
            text=(result.text + passage.text).lstrip(),
            language=result.language or passage.language,
            seconds_done=min(passage.stop, recording.num_samples) / rate,
            finished=passage.stop >= recording.num_samples,
            segments=[*result.segments, *passage.segments] if task.timestamps else [],
            warnings=[*dict.fromkeys([*result.warnings, *recording.warnings, *passage.warnings])],
            num_prompt_tokens=recording.num_prompt_tokens,
            num_generated_tokens=recording.num_generated_tokens,
        )
        yield result


def _passages(front: Frontend, recording: OpenRecording, task: TranscriptionTask) -> Iterator[Passage]:
    if isinstance(how := front.config.family.transcription, Transcriber):
        return how.transcribe(recording, task)
    most = int(how.max_seconds * recording.sample_rate)
    most = min(most, front.config.items.limits.declared["audio"].length or most)
    return passages_by_chat(recording, task, how, front.abilities.languages.get(task.language or ""), most)


def _next_passage(passages: Iterator[Passage], recording: OpenRecording) -> Passage:
    try:
        current_work().check()
        if (passage := next(passages, None)) is None:
            raise EngineError("The plugin's transcribe() stops before the end of the recording.")
        return passage
    finally:
        recording.release()
