"""The host's time for a decoding step on a GPU, with the decoder stubbed: python -m benchmarks.host_step

Every request has all three penalties, and draws with top-k and top-p. Without a GPU the tests' pretended one stands in,
and the time inside PyTorch's calls is left out, since that is then the device's work. Exits non-zero on a miss.
"""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import pytest
import torch
from tests.gpu import pretend

from benchmarks.published_sizes import PACKS
from omnizoo import LLM, SamplingParams
from omnizoo.engine.engine import Engine
from omnizoo.model.batch import Batch
from omnizoo.model.decoder import Decoder

TARGET_MS = {64: 1, 256: 3}
CONTEXTS = (256, 32000)
_NUM_STEPS, _NUM_ROUNDS, _VOCAB_SIZE = 128, 3, 592
_LETTERS = slice(65, 90)
"""Answers are whole characters, as real text mostly is. Broken ones are detokenised one by one."""
_PARAMS = SamplingParams(
    temperature=0.7,
    top_k=20,
    top_p=0.8,
    repetition_penalty=1.05,
    presence_penalty=0.5,
    frequency_penalty=0.1,
    max_tokens=_NUM_ROUNDS * _NUM_STEPS,
    ignore_eos=True,
)


class _Clock:
    def __init__(self) -> None:
        self.steps: list[tuple[int, float]] = []
        """How many tokens each gave, and its seconds."""
        self._left_out = 0.0

    def timing(self, step: Callable[[Engine], bool]) -> Callable[[Engine], bool]:
        def timed(engine: Engine) -> bool:
            before, self._left_out = engine.metrics()["generation_tokens"], 0.0
            start = time.thread_time()
            result = step(engine)
            seconds = time.thread_time() - start - self._left_out
            self.steps.append((int(engine.metrics()["generation_tokens"] - before), seconds))
            return result

        return timed

    def leaving_out(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def untimed(*arguments: Any, **keywords: Any) -> Any:
            start, before = time.thread_time(), self._left_out
            result = function(*arguments, **keywords)
            self._left_out = before + time.thread_time() - start
            return result

        return untimed


def _stub(decoder: Decoder, batch: Batch, cache: object) -> tuple[None, torch.Tensor]:
    rows = batch.arrays["output_rows"]
    logits = torch.empty(len(rows), _VOCAB_SIZE, device=rows.device) if batch.logits is None else batch.logits
    logits.zero_()[:, _LETTERS] = 10
    return None, logits


def _choose_tokens(logits: torch.Tensor, settings: torch.Tensor, penalties: torch.Tensor) -> torch.Tensor:
    """In place of a kernel: any tokens, and no faults."""
    choices = torch.randint(_LETTERS.start, _LETTERS.stop, (len(settings),), device=logits.device)
    return choices * torch.arange(1, -1, -1, device=logits.device)[:, None]


@contextmanager
def _stubbed() -> Iterator[_Clock]:
    clock = _Clock()
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setattr(Decoder, "__call__", _stub)
        patch.setattr(Engine, "step", clock.timing(Engine.step))
        if torch.cuda.is_available():
            patch.setattr(torch.cuda.Event, "synchronize", clock.leaving_out(torch.cuda.Event.synchronize))
        else:
            patch.setattr(pretend._Rules, "__torch_function__", clock.leaving_out(pretend._Rules.__torch_function__))
            patch.setattr(pretend.PretendedGpu, "_captured", lambda gpu, function: function() or (lambda: None))
            patch.setattr(pretend._Kernels, "_choose_tokens", staticmethod(_choose_tokens))
            stack.enter_context(pretend.PretendedGpu().installed(patch))
        yield clock


def _milliseconds(llm: LLM, clock: _Clock, num_sequences: int, context: int) -> float:
    """The median of several means, over steps in which all decode. Prompts share a prefix, and end all over a page."""
    prefix = [index % 500 for index in range(context)]
    prompts = [{"prompt_token_ids": prefix + [n] * (1 + n % 16)} for n in range(num_sequences)]
    clock.steps.clear()
    llm.generate(prompts, _PARAMS, use_tqdm=False)
    steps = [seconds for count, seconds in clock.steps if count == num_sequences][2:-1]
    return float(np.median([part.mean() for part in np.array_split(steps, _NUM_ROUNDS)])) * 1e3


def main() -> None:
    print(torch.cuda.get_device_name() if torch.cuda.is_available() else "A pretended GPU")
    options = {"language_model_only": True, "max_num_seqs": max(TARGET_MS), "max_num_batched_tokens": 8192}
    is_missed = False
    with _stubbed() as clock, LLM(PACKS / "qwen2-vl/files", load_format="dummy", memory="2GiB", **options) as llm:
        for num_sequences, target in TARGET_MS.items():
            for context in CONTEXTS:
                found = _milliseconds(llm, clock, num_sequences, context)
                is_missed |= found > target
                print(f"{num_sequences:4} sequences of {context:6,} tokens: {found:.2f} ms a step. Target: {target}.")
    if is_missed:
        sys.exit("A target was missed.")


if __name__ == "__main__":
    main()
