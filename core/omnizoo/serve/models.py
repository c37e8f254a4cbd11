"""The engine as the routes see it: with names for its adapters, and with its tokenizer within reach."""

import json
import time
from dataclasses import asdict, fields
from typing import Any

from omnizoo.async_llm import AsyncLLM
from omnizoo.engine_args import EngineArgs
from omnizoo.frontend import chat_settings
from omnizoo.log import logger
from omnizoo.outputs import LoRARequest
from omnizoo.prompt.inputs import PromptInput, read_prompt
from omnizoo.prompt.messages import read_chat
from omnizoo.protocol import Call, RequestError
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import InputError


class ServedLLM(AsyncLLM):
    def __init__(self, args: EngineArgs, settings: ServerSettings) -> None:
        self.names = settings.served_model_name or [args.model]
        self.adapters: dict[str, LoRARequest] = {}
        for number, module in enumerate(settings.lora_modules or (), 1):
            name, path = _read_lora_module(module)
            if name in (*self.names, *self.adapters):
                raise InputError(f"--lora-modules: two models are named {name!r}. Rename one.")
            self.adapters[name] = LoRARequest(name, number, path)
        options = {field.name: getattr(args, field.name) for field in fields(args)}
        super().__init__(**options | {"enable_lora": args.enable_lora or bool(self.adapters)})
        self.config = self._front.config
        self._created = int(time.time())
        for adapter in self.adapters.values():  # a bad one is the operator's mistake, not a client's
            for warning in self._front.variant(adapter).warnings:
                logger.warning("%s", warning)

    def adapter(self, model: str | None) -> LoRARequest | None:
        if model and model not in self.names and model not in self.adapters:
            served = ", ".join([*self.names, *self.adapters])
            raise RequestError(f"The model {model[:200]!r} does not exist. Served here: {served}.", "model", 404)
        return self.adapters.get(model or "")

    @property
    def speaks(self) -> bool:
        return self.config.family.speech is not None

    def require_speech(self, param: str) -> None:
        if not self.speaks:
            raise RequestError(
                f"{param}: {self.names[0]} cannot speak. Ask for text, or serve a model that can.", param
            )

    def cards(self) -> list[dict[str, Any]]:
        shared = {"object": "model", "created": self._created, "owned_by": "omnizoo"}
        entries: list[tuple[str, str, str | None]] = [(name, self.config.args.model, None) for name in self.names]
        entries += [(name, str(adapter.lora_path), self.names[0]) for name, adapter in self.adapters.items()]
        return [
            {"id": name, **shared, "root": root, "parent": parent, "max_model_len": self.memory_plan.max_model_len}
            for name, root, parent in entries
        ]

    def tokenize(self, call: Call, add_special_tokens: bool, with_strings: bool) -> dict[str, Any]:
        """The prompt that the call would run, and what each of its media costs. Nothing is decoded."""
        tokenizer = self._front.builder.tokenizer
        prompt = self._front.builder.build(_prompt_input(call))
        tokens = prompt.token_ids
        if not call.is_chat and not add_special_tokens:
            tokens = tokens[len(tokenizer.prefix) : len(tokens) - len(tokenizer.suffix)]
        return {
            "count": len(tokens),
            "max_model_len": self.memory_plan.max_model_len,
            "tokens": tokens,
            "token_strs": [tokenizer.backend.id_to_token(token) for token in tokens] if with_strings else None,
            "items": [asdict(item) for item in prompt.items],
            "warnings": [*call.warnings, *prompt.warnings],
        }

    def detokenize(self, tokens: Any) -> str:
        size = self.config.family.decoder.vocab_size
        if not isinstance(tokens, list) or not all(type(token) is int and 0 <= token < size for token in tokens):
            raise RequestError(f"tokens must be a list of integers from 0 to {size - 1}.", "tokens")
        return self._front.builder.tokenizer.decode(tokens, skip_special_tokens=False)


def _prompt_input(call: Call) -> PromptInput:
    if not call.is_chat:
        return read_prompt(call.prompts[0], None)
    given = call.keywords.get
    settings = chat_settings(
        template=None,
        content_format="auto",
        add_generation_prompt=given("add_generation_prompt", True),
        continue_final_message=given("continue_final_message", False),
        tools=given("tools"),
        template_kwargs=given("chat_template_kwargs"),
        tool_choice=given("tool_choice"),
        parallel_tool_calls=given("parallel_tool_calls"),
    )
    options = given("mm_processor_kwargs"), given("media_io_kwargs"), given("cache_salt")
    return read_chat(call.prompts[0], settings, *options)


def _read_lora_module(text: str) -> tuple[str, str]:
    try:
        name, path = (json.loads(text)[key] for key in ("name", "path")) if text[:1] == "{" else text.split("=", 1)
    except (ValueError, KeyError):
        name = path = ""
    if not name or not path:
        raise InputError(f'--lora-modules takes NAME=PATH or {{"name": ..., "path": ...}}, not {text!r}.')
    return str(name), str(path)
