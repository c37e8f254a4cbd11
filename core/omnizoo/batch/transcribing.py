"""A recording into its row."""

import secrets
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path

from omnizoo import transcription
from omnizoo.batch.records import Job, Listening, Result
from omnizoo.frontend import Frontend
from omnizoo.outputs import LoRARequest
from omnizoo.protocol.transcript_formats import segment_bodies
from omnizoo.types import InputError

_SEGMENT_FIELDS = ("start", "end", "text")


def order_for(listening: Listening, temperature: float | None, seed: int | None) -> transcription.Order:
    return transcription.Order(
        task=listening.task,
        language=listening.language,
        prompt=listening.initial_prompt,
        timestamps=listening.timestamps,
        temperature=temperature,
        seed=secrets.randbits(63) if seed is None else seed,
    )


class Transcriber:
    def __init__(
        self, front: Frontend, listening: Listening, temperature: float | None, adapter: LoRARequest | None
    ) -> None:
        """Refuses what would fail every row."""
        if not front.abilities.transcribes:
            raise InputError(f"{front.config.args.model} cannot transcribe. Say what to ask with --prompt.")
        self._front = front
        self._order = replace(order_for(listening, temperature, front.config.args.seed), lora_request=adapter)
        self._order.task_for(front.config.family, front.abilities)

    async def answer(self, job: Job, result: Result) -> Result:
        assert job.path is not None
        async with aclosing(transcription.stream(self._front, Path(job.path), self._order)) as growing:
            (heard,) = [heard async for heard in growing if heard.finished]
        segments = [{name: segment[name] for name in _SEGMENT_FIELDS} for segment in segment_bodies(heard)]
        return replace(
            result,
            answer={"text": heard.text, "language": heard.language, "duration": heard.duration, "segments": segments},
            prompt_tokens=heard.num_prompt_tokens,
            completion_tokens=heard.num_generated_tokens,
            warnings=heard.warnings,
        )
