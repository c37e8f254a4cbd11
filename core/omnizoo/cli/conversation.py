"""A conversation whose answers stream to stdout, and their thoughts to stderr."""

import asyncio
import dataclasses
import os
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any

from omnizoo.cli import console
from omnizoo.cli.recording import Recording
from omnizoo.outputs import LoRARequest
from omnizoo.sampling_params import RequestOutputKind, SamplingParams
from omnizoo.types import InputError

if TYPE_CHECKING:
    from omnizoo.async_llm import AsyncLLM

Part = dict[str, Any]


def media_part(kind: str, source: str) -> Part:
    """A mistyped path is refused here, before a model is downloaded and loaded for it."""
    if source.partition(":")[0].lower() in ("http", "https", "data", "file"):
        return {"type": kind, kind: source}
    path = os.path.expanduser(source)
    if not os.path.exists(path):
        raise InputError(f"There is no file {source!r}. Check the {kind}'s path.")
    if os.path.isdir(path):
        raise InputError(f"{source!r} is a folder. Name a file in it.")
    # A pipe can be read only once, and a descriptor's name means another file in a worker process.
    is_plain = os.path.isfile(path) and not path.startswith(("/dev/stdin", "/dev/fd/", "/proc/self/"))
    return {"type": kind, kind: source if is_plain else Path(path).read_bytes()}


class Conversation:
    def __init__(
        self,
        llm: "AsyncLLM",
        params: SamplingParams,
        system: str | None,
        use_audio: bool,
        recording: Recording | None,
        adapter: str | None = None,
    ) -> None:
        self._adapter = LoRARequest(adapter, 1, adapter) if adapter else None
        self._llm, self._use_audio, self._recording = llm, use_audio, recording
        self._params = dataclasses.replace(params, output_kind=RequestOutputKind.DELTA)
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []

    def clear(self) -> None:
        self._turns.clear()

    def ask(self, text: str, media: list[Part]) -> None:
        """Print the answer as it comes. The turn is remembered if it ends, or if Ctrl-C cuts it short."""
        media = [{**part, "use_audio": True} if self._use_audio and part["type"] == "video" else part for part in media]
        question = {"role": "user", "content": [*media, {"type": "text", "text": text}]}
        answer = {"role": "assistant", "content": "", "reasoning": ""}
        try:
            asyncio.run(self._stream([*self._opening, *self._turns, question], answer))
        except KeyboardInterrupt:
            self._turns += [question, answer]
            raise
        self._turns += [question, answer]

    async def _stream(self, messages: list[dict[str, Any]], answer: dict[str, str]) -> None:
        warnings: dict[str, None] = {}
        finished = False
        speech: dict[str, Any] = {"modalities": ["text", "audio"]} if self._recording else {}
        try:
            async with aclosing(
                self._llm.chat(messages, self._params, lora_request=self._adapter, **speech)
            ) as outputs:
                async for output in outputs:
                    warnings |= dict.fromkeys(output.warnings)
                    if self._recording and (audio := output.outputs[0].audio) is not None:
                        self._recording.add(audio)
                    if thought := output.outputs[0].reasoning:
                        console.show_thoughts(thought if answer["reasoning"] else f"thinking: {thought}")
                        answer["reasoning"] += thought
                    # Many templates leave the space after the speaker's name for the model to write.
                    if piece := output.outputs[0].text if answer["content"] else output.outputs[0].text.lstrip(" "):
                        if answer["reasoning"] and not answer["content"]:
                            console.note("\n")
                        answer["content"] += piece
                        print(piece, end="", flush=True)
            finished = True
        finally:
            if answer["reasoning"] and not answer["content"]:
                console.note("")
            if answer["content"] or finished:
                print(flush=True)
        for warning in warnings:
            console.note(f"warning: {warning}")
