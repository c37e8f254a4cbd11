"""Checkpoints of the family in `sliding.py`, and transformers' Qwen3.5 under explicit masks as the oracle."""

import json

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models, pre_tokenizers

from omnizoo import LLM

from .support import chosen_logprobs

PAGE, WINDOW, NUM_WORDS = 16, 21, 90
IMAGE_ID, END_ID = NUM_WORDS, NUM_WORDS + 1
MASKS = {
    "mixed": [{"window": WINDOW, "sees_ahead": True}, {"sees_ahead": True}, {"window": 5}],
    "sliding": [{"window": WINDOW, "sees_ahead": True}] * 2,
    "recurrent": [{"window": WINDOW, "sees_ahead": True}, None, {}],
    "global": [{"sees_ahead": True}] * 2,
}
"""For each layer. None makes it a delta net."""
SIZES = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "max_position_embeddings": 2048}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}
SIZES |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
SIZES |= {f"linear_{kind}_head_dim": 16 for kind in ("key", "value")}
ROPE = {"rope_type": "default", "rope_theta": 100, "partial_rotary_factor": 0.5}
ROPE |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
TEMPLATE = (
    "{% for m in messages %}{{ 'w1 ' + m.content + ' <end> ' }}{% endfor %}{% if add_generation_prompt %}w1 {% endif %}"
)


class MaskedModel:
    def __init__(self, folder, masks):
        from transformers import Qwen3_5ForCausalLM, Qwen3_5TextConfig

        types = ["linear_attention" if mask is None else "full_attention" for mask in masks]
        config = Qwen3_5TextConfig(
            **SIZES, num_hidden_layers=len(masks), layer_types=types, rope_parameters=ROPE, masks=masks
        )
        torch.manual_seed(0)
        self.folder, self._masks, self._colours = folder, masks, torch.randn(32, 3)
        self._model = model = Qwen3_5ForCausalLM(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter.normal_(0, 0.25)
        (folder / "config.json").write_text(json.dumps(config.to_dict() | {"model_type": "sliding"}))
        save_file({**model.state_dict(), "colours.weight": self._colours}, folder / "model.safetensors")
        tokenizer = Tokenizer(models.WordLevel({f"w{index}": index for index in range(NUM_WORDS)}, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        tokenizer.add_special_tokens(["<image>", "<end>"])
        tokenizer.save(str(folder / "tokenizer.json"))
        (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<end>", "chat_template": TEMPLATE}))

    def llm(self, **options):
        return LLM(self.folder, dtype="float32", **options)

    def assert_right(self, output, pictures=()):
        """Each token that has a log-probability, in the prompt and in every answer."""
        for answer in output.outputs:
            tokens = [*output.prompt_token_ids, *answer.token_ids]
            scored = zip((output.prompt_logprobs or [])[1:], tokens[1:], strict=False)
            ours = [*(step[token].logprob for step, token in scored), *chosen_logprobs(answer)]
            table = self._logits(tokens[:-1], pictures).log_softmax(-1)
            np.testing.assert_allclose(ours, table[range(len(table)), tokens[1:]][-len(ours) :], rtol=0, atol=2e-4)

    def _logits(self, tokens, pictures):
        lines = [line for picture in pictures for line in torch.tensor(np.array(picture) / 255).float()]
        places = [index for index, token in enumerate(tokens) if token == IMAGE_ID]
        x, span = self._model.get_input_embeddings()(torch.tensor(tokens)), -1 - torch.arange(len(tokens))
        for number, line in enumerate(lines):
            own, places = places[: len(line)], places[len(line) :]
            x[own], span[own] = line @ self._colours.T, number
        distance, hooks = torch.arange(len(tokens))[:, None] - torch.arange(len(tokens)), []
        for layer, rule in zip(self._model.model.layers, self._masks, strict=True):
            if rule is not None:
                mask = (distance >= 0) | ((span[:, None] == span) & rule.get("sees_ahead", False))
                mask &= distance < rule.get("window", len(tokens))
                given = {"attention_mask": torch.where(mask, 0.0, -torch.inf)[None, None]}
                hook = lambda _, args, kwargs, given=given: (args, kwargs | given)  # noqa: E731
                hooks.append(layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True))
        logits = self._model(inputs_embeds=x[None], use_cache=False).logits[0]
        for hook in hooks:
            hook.remove()
        return logits
