"""Outputs as OpenAI's response bodies, whole or in chunks."""

import base64
import json
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from omnizoo.outputs import CompletionOutput, Logprob, Logprobs, RequestOutput
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.protocol.requests import ChatCompletionRequest, ParsedRequest
from omnizoo.protocol.sound import encode
from omnizoo.protocol.spoken import Transcripts

Json = dict[str, Any]

_MANY = 256
_IMPOSSIBLE = -9999.0
"""OpenAI's stand-in for minus infinity, which JSON lacks."""


@dataclass
class _Progress:
    """What has been sent of one choice."""

    begun: bool = False
    num_tool_calls: int = 0
    text_offset: int = 0
    audio_id: str = ""
    transcript: str = ""


class ResponseBuilder:
    """Use one for each request: `whole`, or `chunks` for each output and then `usage_chunk`."""

    def __init__(
        self, request: ParsedRequest, model: str, tokenizer: PromptTokenizer, transcripts: Transcripts | None = None
    ) -> None:
        self._request, self._body, self._is_chat = (
            request,
            request.body,
            isinstance(request.body, ChatCompletionRequest),
        )
        self._decode = partial(tokenizer.decode, skip_special_tokens=False)
        self._transcripts = transcripts or Transcripts()
        self._head = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{self._body.request_id or uuid.uuid4().hex}",
            "object": f"chat.completion{'.chunk' * self._body.stream}" if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._progress: defaultdict[int, _Progress] = defaultdict(_Progress)
        self._prompts_seen: set[int] = set()
        self._num_prompt_tokens = self._num_cached_tokens = self._num_new_tokens = self._num_reasoning_tokens = 0
        self._num_accepted_tokens = self._num_rejected_tokens = 0
        self._warned: set[str] = set()

    def whole(self, outputs: Sequence[RequestOutput]) -> Json:
        """One finished output for each prompt, in order."""
        return {**self._head, "choices": list(self._all_choices(outputs)), **self._ending(outputs)}

    def whole_text(self, outputs: Sequence[RequestOutput]) -> Iterator[str]:
        """The same as JSON, in parts. Only one choice exists at a time, and other threads get their turn."""
        yield json.dumps(self._head)[:-1] + ', "choices": ['
        for index, choice in enumerate(self._all_choices(outputs)):
            yield ", " * bool(index) + "".join(_in_parts(choice))
        yield "], " + "".join(_in_parts(self._ending(outputs)))[1:]

    def _all_choices(self, outputs: Sequence[RequestOutput]) -> Iterator[Json]:
        return (choice for number, output in enumerate(outputs) for choice in self._choices(number, output))

    def _ending(self, outputs: Sequence[RequestOutput]) -> Json:
        body: Json = {"usage": self._usage(), "warnings": self._new_warnings(outputs)}
        if self._is_chat:
            body["items"] = [asdict(item) for item in outputs[0].items]
        if self._is_chat and outputs[0].prompt_logprobs:
            body["prompt_logprobs"] = _prompt_logprobs(outputs[0])
        if self._is_chat and self._body.return_token_ids:
            body["prompt_token_ids"] = outputs[0].prompt_token_ids
        return body

    def chunks(self, prompt_number: int, output: RequestOutput) -> list[Json]:
        content = None if self._request.audio_format else ""
        opening = [
            {"index": answer.index, "delta": {"role": "assistant", "content": content}, "finish_reason": None}
            for answer in output.outputs
            if self._is_chat and not self._progress[answer.index].begun
        ]
        is_first = prompt_number not in self._prompts_seen
        chunks: list[Json] = [{**self._head, "choices": [c]} for c in (*opening, *self._choices(prompt_number, output))]
        if chunks and (warnings := self._new_warnings([output])):
            chunks[0]["warnings"] = warnings
        if chunks and is_first and output.items:
            chunks[0]["items"] = [asdict(item) for item in output.items]
        if chunks and is_first and self._is_chat and self._body.return_token_ids:
            chunks[0]["prompt_token_ids"] = output.prompt_token_ids
        if self._body.stream_options.include_usage and self._body.stream_options.continuous_usage_stats:
            return [{**chunk, "usage": self._usage()} for chunk in chunks]
        return chunks

    def usage_chunk(self) -> Json:
        return {**self._head, "choices": [], "usage": self._usage()}

    def _choices(self, prompt_number: int, output: RequestOutput) -> Iterator[Json]:
        if prompt_number not in self._prompts_seen:
            self._prompts_seen.add(prompt_number)
            self._num_prompt_tokens += len(output.prompt_token_ids)
            self._num_cached_tokens += output.num_cached_tokens
        for answer in output.outputs:
            self._num_new_tokens += len(answer.token_ids)
            self._num_reasoning_tokens += answer.num_reasoning_tokens
            self._num_accepted_tokens += answer.num_accepted_tokens
            self._num_rejected_tokens += answer.num_rejected_tokens
            index = prompt_number * self._request.params.n + answer.index
            progress = self._progress[index]
            choice = {"index": index, "finish_reason": answer.finish_reason, "stop_reason": answer.stop_reason}
            choice |= self._chat(answer, progress) if self._is_chat else self._text(output, answer, progress)
            progress.begun = True
            yield {**choice, "token_ids": answer.token_ids} if self._body.return_token_ids else choice

    def _chat(self, answer: CompletionOutput, progress: _Progress) -> Json:
        body, tools = self._body, self._request.prompts[0].chat.tools
        message: Json = {"content": answer.text} if body.stream else {"role": "assistant", "content": answer.text}
        if self._request.include_reasoning and (answer.reasoning or not body.stream):
            message |= {"reasoning": answer.reasoning, "reasoning_content": answer.reasoning}
        for tool_call in answer.tool_calls:
            function = {"name": tool_call.name, "arguments": tool_call.arguments}
            entry: Json = {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
            if body.functions:
                message["function_call"] = function
            else:
                place = {"index": progress.num_tool_calls} if body.stream else {}
                message.setdefault("tool_calls", []).append(entry | place)
            message["content"] = answer.text or None
            progress.num_tool_calls += 1
        if audio_format := self._request.audio_format:
            message |= {"content": None, "audio": self._audio(answer, progress, audio_format)}
        choice: Json = {"delta" if body.stream else "message": message, "logprobs": None}
        if progress.num_tool_calls and answer.finish_reason == "stop" and tools and tools.choice != "named":
            choice["finish_reason"] = "function_call" if body.functions else "tool_calls"
        if answer.logprobs is not None:
            content = [
                {**_entry(step[token]), "top_logprobs": [_entry(logprob) for logprob in self._likeliest(step)]}
                for token, step in zip(answer.token_ids, answer.logprobs, strict=True)
            ]
            choice["logprobs"] = {"content": content}
        return choice

    def _audio(self, answer: CompletionOutput, progress: _Progress, audio_format: str) -> Json:
        """Clients join the strings of a stream, so the id comes only first, and the expiry only last."""
        audio: Json = {"data": base64.b64encode(encode(answer.audio, audio_format)).decode(), "transcript": answer.text}
        progress.transcript += answer.text
        if not progress.audio_id:
            audio["id"] = progress.audio_id = f"audio_{uuid.uuid4().hex}"
        expires_at = self._transcripts.keep(progress.audio_id, progress.transcript)
        return {**audio, "expires_at": expires_at} if answer.finish_reason else audio

    def _text(self, output: RequestOutput, answer: CompletionOutput, progress: _Progress) -> Json:
        choice: Json = {"text": answer.text, "logprobs": None}
        steps: list[tuple[int, Logprobs | None]] = list(zip(answer.token_ids, answer.logprobs or (), strict=False))
        if self._body.echo and not progress.begun:
            choice["text"] = (output.prompt or self._decode(output.prompt_token_ids)) + answer.text
            steps[:0] = zip(output.prompt_token_ids, output.prompt_logprobs or (), strict=False)
        if answer.logprobs is not None:
            texts = [(step[token].decoded_token or "") if step else self._decode([token]) for token, step in steps]
            offsets = []
            for text in texts:
                offsets.append(progress.text_offset)
                progress.text_offset += len(text)
            choice["logprobs"] = {
                "tokens": texts,
                "text_offset": offsets,
                "token_logprobs": [step and _finite(step[token]) for token, step in steps],
                "top_logprobs": [step and _by_text(step) for _, step in steps],
            }
        if output.prompt_logprobs and not self._body.stream:
            choice["prompt_logprobs"] = _prompt_logprobs(output)
        if self._body.return_token_ids and not progress.begun:
            choice["prompt_token_ids"] = output.prompt_token_ids
        return choice

    def _likeliest(self, step: Logprobs) -> list[Logprob]:
        count = self._request.params.logprobs
        return sorted(step.values(), key=lambda logprob: logprob.rank)[: None if count == -1 else count]

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_new_tokens,
            "total_tokens": self._num_prompt_tokens + self._num_new_tokens,
            "prompt_tokens_details": {"cached_tokens": self._num_cached_tokens},
            "completion_tokens_details": {
                "reasoning_tokens": self._num_reasoning_tokens,
                "accepted_prediction_tokens": self._num_accepted_tokens,
                "rejected_prediction_tokens": self._num_rejected_tokens,
            },
        }

    def _new_warnings(self, outputs: Sequence[RequestOutput]) -> list[str]:
        found = dict.fromkeys(
            [*self._request.warnings, *(warning for output in outputs for warning in output.warnings)]
        )
        new = [warning for warning in found if warning not in self._warned]
        self._warned.update(new)
        return new


def is_large(outputs: Sequence[RequestOutput]) -> bool:
    """Whether writing them takes long enough to hold up an event loop. Sound must be compressed."""
    answers = [answer for output in outputs for answer in output.outputs]
    scores = [answer.logprobs for answer in answers] + [output.prompt_logprobs for output in outputs]
    num_scores = sum(len(steps) * len(steps[-1] or ()) for steps in scores if steps)
    return num_scores + len(answers) > _MANY or any(answer.audio for answer in answers)


def _in_parts(value: Any) -> Iterator[str]:
    """`json.dumps` holds the interpreter's lock to its end, so it is given long lists in slices."""
    if isinstance(value, dict):
        for index, (key, entry) in enumerate(value.items()):
            yield f"{', ' if index else '{'}{json.dumps(key)}: "
            yield from _in_parts(entry)
        yield "}" if value else "{}"
    elif isinstance(value, list) and value:
        yield "[" + ", ".join(json.dumps(value[i : i + _MANY])[1:-1] for i in range(0, len(value), _MANY)) + "]"
    else:
        yield json.dumps(value)


def _finite(logprob: Logprob) -> float:
    return max(_IMPOSSIBLE, logprob.logprob)


def _entry(logprob: Logprob) -> Json:
    return {
        "token": logprob.decoded_token or "",
        "logprob": _finite(logprob),
        "bytes": list(logprob.token_bytes or b""),
    }


def _by_text(step: Logprobs) -> dict[str, float]:
    """Where tokens read alike, the likelier stands."""
    found: dict[str, float] = {}
    for logprob in sorted(step.values(), key=lambda logprob: logprob.rank):
        found.setdefault(logprob.decoded_token or "", _finite(logprob))
    return found


def _prompt_logprobs(output: RequestOutput) -> list[Json | None]:
    def described(step: Logprobs) -> Json:
        return {
            str(token): {"logprob": _finite(entry), "rank": entry.rank, "decoded_token": entry.decoded_token}
            for token, entry in step.items()
        }

    return [described(step) if step else None for step in output.prompt_logprobs or ()]
