"""What `LLM` and `AsyncLLM` offer alike, since it never waits for the engine."""

from dataclasses import fields
from functools import cached_property
from typing import Any, Self

from omnizoo.engine_args import EngineArgs
from omnizoo.frontend import Frontend
from omnizoo.outputs import Abilities
from omnizoo.sampling_params import SamplingParams
from omnizoo.startup.memory import MemoryPlan


class BaseLLM:
    def __init__(self, model: Any, **options: Any) -> None:
        self._front = Frontend(EngineArgs(model=model, **options))

    @classmethod
    def from_engine_args(cls, engine_args: EngineArgs) -> Self:
        return cls(**{field.name: getattr(engine_args, field.name) for field in fields(engine_args)})

    @property
    def memory_plan(self) -> MemoryPlan:
        return self._front.config.plan

    @property
    def kernels(self) -> str:
        """The name of the back end in use."""
        return self._front.model.kernels.name

    @property
    def abilities(self) -> Abilities:
        return self._front.abilities

    def get_tokenizer(self) -> Any:
        """The engine's tokenizer, as a transformers one."""
        return self._tokenizer

    def get_default_sampling_params(self) -> SamplingParams:
        """The checkpoint's, which apply where a call gives none."""
        return self._front.default_params.clone()

    def shutdown(self) -> None:
        """Stop the engine and free its memory now, not when this object is collected. Unfinished requests fail."""
        self._front.shutdown()

    @cached_property
    def _tokenizer(self) -> Any:
        from transformers import PreTrainedTokenizerFast

        form, backend = self._front.config.family.prompt_format, self._front.builder.tokenizer.backend
        named = {key: token for key, token in form.named_tokens.items() if key[:-6] in ("bos", "eos", "pad", "unk")}
        return PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=form.checkpoint_template, **named)
