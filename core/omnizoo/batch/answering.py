"""Jobs into results, by an engine. It knows nothing of where jobs come from or where results go."""

import asyncio
import itertools
import json
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing
from dataclasses import asdict, replace
from typing import Any

from omnizoo.async_llm import AsyncLLM
from omnizoo.batch.records import Job, Question, Result
from omnizoo.log import logger
from omnizoo.outputs import CompletionOutput, RequestOutput
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.protocol import Call, Reply, error_reply, read_chat_request, read_completion_request
from omnizoo.sampling_params import RequestOutputKind
from omnizoo.types import EngineError, InputError

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Answerer:
    def __init__(self, llm: AsyncLLM, model: str, sampling: dict[str, Any], question: Question | None) -> None:
        """`sampling` lies over the checkpoint's defaults, and under a request's own fields."""
        self._llm, self._model, self._question = llm, model, question
        changes = {**sampling, "output_kind": RequestOutputKind.FINAL_ONLY}
        if question and question.schema is not None:
            changes["structured_outputs"] = {"json": question.schema}
        self._params = replace(llm.get_default_sampling_params(), **changes)
        if question and self._params.structure:  # one that cannot be enforced would fail every row
            from omnizoo.sampling.structured.compiler import Compiler

            config = llm._front.config
            Compiler(config.family, llm._front.builder.tokenizer).constraints(self._params, None)

    async def answer_all(self, jobs: Iterable[Job], at_once: int) -> AsyncGenerator[Result, None]:
        """Results as they finish. Raises only if the engine stops, which is no fault of any job."""
        waiting, running = iter(jobs), set[asyncio.Task[Result]]()
        try:
            while True:
                running |= {
                    asyncio.create_task(self._answer(job)) for job in itertools.islice(waiting, at_once - len(running))
                }
                if not running:
                    return
                finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in finished:
                    running.remove(task)
                    yield task.result()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _answer(self, job: Job) -> Result:
        result = Result(
            source=job.source, custom_id=job.custom_id, fingerprint=await asyncio.to_thread(job.fingerprint)
        )
        if refusal := job.error or _refusal(job):
            return replace(result, error=refusal, status_code=400)
        try:
            call = await asyncio.to_thread(self._call, job)
            outputs = [await self._run(call, prompt) for prompt in call.prompts]
            body = Reply(call, self._model).whole(outputs)
            answers = [answer for output in outputs for answer in output.outputs]
            result = replace(
                result,
                prompt_tokens=body["usage"]["prompt_tokens"],
                completion_tokens=body["usage"]["completion_tokens"],
                warnings=body["warnings"] + self._warnings(call, answers, body["warnings"]),
            )
            values = [_value(call, answer, self._llm._front.builder.tokenizer) for answer in answers]
            return replace(result, answer=values[0] if len(values) == 1 else values, body=body)
        except Exception as error:
            if self._llm.errored:
                raise
            if not isinstance(error, InputError | EngineError):
                logger.exception("%s failed", job.source)
            status, body = error_reply(error, job.body)
            return replace(result, error=body["error"]["message"], status_code=status, body=body)

    def _call(self, job: Job) -> Call:
        if self._question is None:
            return (read_chat_request if job.url == _CHAT else read_completion_request)(job.body, self._params)
        system = self._question.system
        messages: list[Any] = [] if system is None else [{"role": "system", "content": system}]
        parts = [{"type": job.kind, "path": job.path}, {"type": "text", "text": self._question.prompt}]
        return Call(is_chat=True, prompts=[[*messages, {"role": "user", "content": parts}]], params=self._params)

    async def _run(self, call: Call, prompt: Any) -> RequestOutput:
        start = self._llm.chat if call.is_chat else self._llm.generate
        async with aclosing(start(prompt, call.params, **call.keywords)) as outputs:
            return [output async for output in outputs][-1]

    def _warnings(self, call: Call, answers: list[CompletionOutput], given: list[str]) -> list[str]:
        """What a client of the server would see in other fields, for which a row has no column."""
        found = []
        if call.model not in (None, self._model):
            found.append(f"The request names the model {call.model!r}, and was answered by {self._model!r}.")
        is_cut = any(answer.finish_reason == "length" for answer in answers)
        if is_cut and not any("max_tokens" in warning for warning in given):
            found.append("The token limit cut the answer short.")
        return found


def _refusal(job: Job) -> str | None:
    if job.path is not None:
        return None
    if job.url not in (_CHAT, _COMPLETIONS):
        return f'The "url" must be {_CHAT} or {_COMPLETIONS}, not {job.url!r}.'
    if isinstance(job.body, dict) and job.body.get("stream"):
        return 'A batch cannot stream. Leave out "stream".'
    return None


def _value(call: Call, answer: CompletionOutput, tokenizer: PromptTokenizer) -> Any:
    must_call = call.tool_mode in ("required", "named")
    is_json = call.params.structure is not None and call.params.structure.is_json
    if answer.finish_reason == "length" and (is_json or must_call):
        text = answer.text or tokenizer.decode(answer.token_ids, False)  # half a call is no part of `text`
        raise InputError(
            f"The token limit cut the JSON short after {len(answer.token_ids)} tokens. "
            f"Raise max_tokens, or max_model_len if the context is full. It had come to: {text}"
        )
    if answer.tool_calls:
        return [asdict(tool_call) for tool_call in answer.tool_calls]
    if not is_json or call.keywords.get("continue_final_message"):  # the rest of a value does not parse
        return answer.text.lstrip(" ") if call.is_chat and not is_json else answer.text
    try:
        value = json.loads(answer.text)
        json.dumps(value, allow_nan=False)  # 1e999 reads as infinity
    except ValueError as error:
        raise InputError(f"The answer is not usable JSON ({error}): {answer.text}") from None
    return value
