"""Jobs into results, by an engine. It knows nothing of where jobs come from or where results go."""

import asyncio
import json
from collections.abc import AsyncGenerator, Iterable
from dataclasses import asdict, replace
from typing import Any

from omnizoo.batch.confidence import lowest_probabilities
from omnizoo.batch.records import Assignment, Job, Listening, Question, Result
from omnizoo.batch.transcribing import Transcriber
from omnizoo.frontend import Frontend
from omnizoo.log import logger
from omnizoo.outputs import CompletionOutput, LoRARequest
from omnizoo.prompt.messages import read_chat
from omnizoo.prompt.tokenizer import PromptTokenizer
from omnizoo.protocol.errors import error_response
from omnizoo.protocol.requests import ChatCompletionRequest, CompletionRequest, ParsedRequest, Policy
from omnizoo.protocol.responses import ResponseBuilder
from omnizoo.sampling.completion import NO_ANSWER
from omnizoo.sampling_params import DefaultLimit
from omnizoo.startup.prompting import TOKENS_OF_A_PAGE
from omnizoo.types import EngineError, InputError
from omnizoo.work import off_loop

_CHAT, _COMPLETIONS = "/v1/chat/completions", "/v1/completions"
_THINKING_LIMIT = DefaultLimit(32_768)


class BatchRunner:
    def __init__(self, front: Frontend, sampling: dict[str, Any], assignment: Assignment) -> None:
        """`sampling` lies over the checkpoint's defaults and under a request's fields.

        It may also hold `include_reasoning` and `adapter`.
        """
        sampling = dict(sampling)
        self._adapter = LoRARequest(path, 1, path) if (path := sampling.pop("adapter", None)) else None
        front.variant(self._adapter)  # one that cannot be loaded would fail every row
        question = assignment if isinstance(assignment, Question) else None
        self._front, self._question, self._fill_in = front, question, self._generate
        if isinstance(assignment, Listening):
            self._fill_in = Transcriber(front, assignment, sampling.get("temperature"), self._adapter).answer
        elif not front.abilities.chats:
            raise InputError(
                f"{front.config.args.model} only transcribes. Give it a folder of recordings, without --prompt; "
                "names and rare words go in --initial-prompt."
            )
        self._prompt, self._to_markdown = question and question.prompt, None
        if question and (document := front.config.family.document_format):
            self._prompt = document.prompt if self._prompt is None else self._prompt
            if question.markdown:
                self._to_markdown = document.to_markdown
                document.to_markdown("")  # raises if it needs a package
        if question and self._prompt is None and not question.row_prompts:
            raise InputError(
                f"{front.config.args.model} has no prompt of its own for reading documents. Say what to ask about "
                'each page, as in --prompt "Write this page as Markdown."'
            )
        self._model, self._tokenizer = front.config.args.model, front.builder.tokenizer
        include_reasoning = sampling.pop("include_reasoning", False)
        if question and question.schema is not None:
            sampling["structured_outputs"] = {"json": question.schema}
        converts = question is not None and question.markdown
        if converts:
            sampling.setdefault("repetition_detection", True)
        params = replace(front.default_params, **sampling)
        if isinstance(params.max_tokens, DefaultLimit) and _may_think(front):
            params = replace(params, max_tokens=_THINKING_LIMIT)
        elif isinstance(params.max_tokens, DefaultLimit) and converts:
            params = replace(params, max_tokens=TOKENS_OF_A_PAGE)
        self._policy = Policy(params, include_reasoning=include_reasoning)
        if question and params.structure:  # one that cannot be enforced would fail every row
            from omnizoo.sampling.structured.compiler import Compiler

            Compiler(front.config.family, self._tokenizer).constraints(params, None)

    async def run(self, jobs: Iterable[Job], at_once: int) -> AsyncGenerator[Result, None]:
        """Results as they finish. Raises only if the engine stops, which is no fault of any job."""
        room = self._front.config.budgets.requests.largest_claim // 4  # a line is copied as it is read and hashed
        waiting, running = iter(jobs), dict[asyncio.Task[Result], int]()
        try:
            while True:
                while len(running) < at_once and sum(running.values()) <= room and (job := next(waiting, None)):
                    running[asyncio.create_task(self._answer(job))] = job.num_bytes
                if not running:
                    return
                finished, _ = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in finished:
                    del running[task]
                    yield task.result()
        finally:
            for task in running:
                task.cancel()
            await asyncio.gather(*running, return_exceptions=True)

    async def _answer(self, job: Job) -> Result:
        fingerprint = await off_loop(job.fingerprint)
        result = Result(
            source=job.source, page=job.page, columns=job.columns, custom_id=job.custom_id, fingerprint=fingerprint
        )
        if refusal := job.error or _refusal(job):
            return replace(result, error=refusal, status_code=400)
        try:
            return await self._fill_in(job, result)
        except Exception as error:
            return self._failed(job, result, error)

    async def _generate(self, job: Job, result: Result) -> Result:
        request = await off_loop(self._parse, job)
        settings = request.params, self._adapter, request.body.priority
        outputs = [output for prompt in request.prompts async for output in self._front.stream(prompt, *settings)]
        body = ResponseBuilder(request, self._model, self._tokenizer).whole(outputs)
        answers = [answer for output in outputs for answer in output.outputs]
        listed = [job.warning] if job.warning else []
        result = replace(
            result,
            reasoning=_one_or_all([answer.reasoning for answer in answers]) if request.include_reasoning else None,
            prompt_tokens=body["usage"]["prompt_tokens"],
            completion_tokens=body["usage"]["completion_tokens"],
            warnings=listed + body["warnings"] + self._warnings(request.body.model, answers, body["warnings"]),
        )
        try:
            if unanswered := [warning for output in outputs for warning in output.warnings if NO_ANSWER in warning]:
                raise InputError(unanswered[0])
            values = [_value(request, answer, self._tokenizer) for answer in answers]
            if self._to_markdown:
                values = [await off_loop(self._to_markdown, value) for value in values]
        except InputError as error:  # its row keeps the counts and the thoughts
            return self._failed(job, result, error)
        if self._question and self._question.confidence:
            is_json = request.params.structure is not None and request.params.structure.is_json
            result = replace(result, confidence=lowest_probabilities(answers[0], is_json))
        return replace(result, answer=_one_or_all(values), body=body)

    def _failed(self, job: Job, result: Result, error: Exception) -> Result:
        if self._front.errored:
            raise error
        if not isinstance(error, InputError | EngineError):
            logger.error("%s failed", job.source, exc_info=error)
        status, body = error_response(error, job.body)
        return replace(result, error=body["error"]["message"], status_code=status, body=body)

    def _parse(self, job: Job) -> ParsedRequest:
        if self._question is None:
            return (ChatCompletionRequest if job.url == _CHAT else CompletionRequest).read(job.body).parse(self._policy)
        system, prompt = self._question.system, job.prompt or self._prompt
        if prompt is None:
            raise InputError("Its row has no prompt. Write one there, or give --prompt for all such rows.")
        messages: list[Any] = [] if system is None else [{"role": "system", "content": system}]
        part = {"type": job.kind, "path": job.path} | ({"pages": job.page} if job.page else {})
        messages.append({"role": "user", "content": [part, prompt]})
        limit = self._policy.defaults.max_tokens  # unlike a client's chat, this one keeps the default
        body = {"messages": messages, "max_tokens": limit, "logprobs": bool(self._question.confidence)}
        return ChatCompletionRequest.read(body).parse(self._policy)

    def _warnings(self, model: str | None, answers: list[CompletionOutput], given: list[str]) -> list[str]:
        """What a client of the server would see in other fields, for which a row has no column."""
        found = []
        if model not in (None, self._model):
            found.append(f"The request names the model {model!r}, and was answered by {self._model!r}.")
        is_cut = any(answer.finish_reason == "length" and not answer.stop_reason for answer in answers)
        if is_cut and not any("max_tokens" in warning for warning in given):
            found.append("The token limit cut the answer short.")
        return found


def _may_think(front: Frontend) -> bool:
    if front.builder.reasoning_format is None:
        return False
    try:
        start = front.builder.build(read_chat([{"role": "user", "content": "?"}])).thinking
    except InputError:  # a family that takes no chat without media
        return True
    return start is not None and start.opening != "past" and not start.is_unwanted


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values


def _refusal(job: Job) -> str | None:
    if job.path is not None:
        return None
    if job.url not in (_CHAT, _COMPLETIONS):
        return f'The "url" must be {_CHAT} or {_COMPLETIONS}, not {job.url!r}.'
    if isinstance(job.body, dict) and job.body.get("stream"):
        return 'A batch cannot stream. Leave out "stream".'
    return None


def _value(request: ParsedRequest, answer: CompletionOutput, tokenizer: PromptTokenizer) -> Any:
    prompt, structure = request.prompts[0], request.params.structure
    must_call = prompt.chat.tools is not None and prompt.chat.tools.choice in ("required", "named")
    is_json = structure is not None and structure.is_json
    if answer.finish_reason == "length" and (is_json or must_call):
        # Half a call is no part of `text`.
        text = answer.text or tokenizer.decode(answer.token_ids[answer.num_reasoning_tokens :], False)
        if answer.stop_reason:
            raise InputError(f"The JSON was ended after {len(answer.token_ids)} tokens, as it was looping: {text}")
        raise InputError(
            f"The token limit cut the JSON short after {len(answer.token_ids)} tokens. "
            f"Raise max_tokens, or max_model_len if the context is full. It had come to: {text}"
        )
    if answer.tool_calls:
        return [asdict(tool_call) for tool_call in answer.tool_calls]
    if not is_json or prompt.chat.continue_final_message:  # the rest of a value does not parse
        return answer.text.lstrip(" ") if prompt.messages and not is_json else answer.text
    try:
        value = json.loads(answer.text)
        json.dumps(value, allow_nan=False)  # 1e999 reads as infinity
    except ValueError as error:
        raise InputError(f"The answer is not usable JSON ({error}): {answer.text}") from None
    return value
