"""The engine under the names that requests use for its model and its adapters."""

import json
import time
from dataclasses import replace
from typing import Any

from omnizoo.engine_args import EngineArgs
from omnizoo.frontend import Frontend
from omnizoo.log import logger
from omnizoo.outputs import LoRARequest
from omnizoo.protocol import RequestError
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import InputError


class ServedModels:
    def __init__(self, args: EngineArgs, settings: ServerSettings) -> None:
        self.names = settings.served_model_name or [args.model]
        self.adapters: dict[str, LoRARequest] = {}
        for number, module in enumerate(settings.lora_modules or (), 1):
            name, path = _read_lora_module(module)
            if name in (*self.names, *self.adapters):
                raise InputError(f"--lora-modules: two models are named {name!r}. Rename one.")
            self.adapters[name] = LoRARequest(name, number, path)
        self.front = Frontend(replace(args, enable_lora=args.enable_lora or bool(self.adapters)))
        self._created = int(time.time())
        for adapter in self.adapters.values():  # a bad one is the operator's mistake, not a client's
            for warning in self.front.variant(adapter).warnings:
                logger.warning("%s", warning)

    def adapter(self, model: str | None) -> LoRARequest | None:
        if model and model not in self.names and model not in self.adapters:
            served = ", ".join([*self.names, *self.adapters])
            raise RequestError(f"The model {model[:200]!r} does not exist. Served here: {served}.", "model", 404)
        return self.adapters.get(model or "")

    @property
    def speaks(self) -> bool:
        return self.front.config.family.speech is not None

    def require_speech(self, param: str) -> None:
        if not self.speaks:
            raise RequestError(
                f"{param}: {self.names[0]} cannot speak. Ask for text, or serve a model that can.", param
            )

    def require_chat(self) -> None:
        if not self.front.abilities.chats:
            raise RequestError(
                f"{self.names[0]} only transcribes. Upload the recording to /v1/audio/transcriptions.", "model"
            )

    def cards(self) -> list[dict[str, Any]]:
        config, shared = self.front.config, {"object": "model", "created": self._created, "owned_by": "omnizoo"}
        entries: list[tuple[str, str, str | None]] = [(name, config.args.model, None) for name in self.names]
        entries += [(name, str(adapter.lora_path), self.names[0]) for name, adapter in self.adapters.items()]
        return [
            {"id": name, **shared, "root": root, "parent": parent, "max_model_len": config.plan.max_model_len}
            for name, root, parent in entries
        ]


def _read_lora_module(text: str) -> tuple[str, str]:
    try:
        name, path = (json.loads(text)[key] for key in ("name", "path")) if text[:1] == "{" else text.split("=", 1)
    except (ValueError, KeyError):
        name = path = ""
    if not name or not path:
        raise InputError(f'--lora-modules takes NAME=PATH or {{"name": ..., "path": ...}}, not {text!r}.')
    return str(name), str(path)
