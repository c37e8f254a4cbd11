"""In every family, an adapter on every module gives what the same update merged into the weights gives."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import pack
from omnizoo import InputError, LoRARequest

from .support import cheapest_with_each_kind

RANK, ALPHA = 3, 6
BODIES = ("model", "model.language_model", "language_model.model")


def save_adapter(folder, tensors, **config):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": RANK, "lora_alpha": ALPHA, **config}))
    save_file({f"base_model.model.{name}": t for name, t in tensors.items()}, folder / "adapter_model.safetensors")
    return LoRARequest(folder.name, 1, folder)


def is_linear_or_convolution(name, tensor):
    """By the names that PEFT's users target; tables of positions and tokens are other kinds of module."""
    is_table = any(word in name for word in ("position", "pos_embed", "embed_tokens", "word_embeddings"))
    is_depthwise = name.endswith(("linear_attn.conv1d.weight", "depthwise_conv1d.weight"))  # it has no matrix to factor
    return name.endswith(".weight") and tensor.ndim > 1 and not (is_table or is_depthwise or name.startswith("tts."))


def low_rank_everywhere(weights):
    adapter = {}
    for name, weight in weights.items():
        if is_linear_or_convolution(name, weight):
            down, up = torch.randn(RANK, *weight.shape[1:]) * weight.std(), torch.randn(len(weight), RANK) * 0.1
            module = name.removesuffix(".weight")
            adapter |= {f"{module}.lora_A.weight": down, f"{module}.lora_B.weight": up}
            weight += ALPHA / RANK * (up @ down.flatten(1)).view_as(weight)
    return adapter


def every_tensor_saved_whole(weights):
    for name, weight in weights.items():
        weight *= 1 + 0.2 * torch.randn_like(weight) * ("inv_freq" not in name)
    return weights


@pytest.mark.parametrize("change", [low_rank_everywhere, every_tensor_saved_whole])
def test_an_adapter_equals_merged_weights(family, llm, tmp_path, change):
    torch.manual_seed(0)
    weights = {name: tensor.float() for name, tensor in load_file(family.model / "model.safetensors").items()}
    for name in weights.keys() & {f"{body}.embed_tokens.weight" for body in BODIES}:
        # As in PEFT, an adapter changes a tied head apart from the embedding.
        if not any(other.endswith("lm_head.weight") for other in weights):
            weights["lm_head.weight"] = weights[name].clone()
    adapter = save_adapter(tmp_path / "adapter", change(weights))
    save_file(weights, family.copy(tmp_path / "merged") / "model.safetensors")
    merged = family.llm(tmp_path / "merged", max_num_batched_tokens=512)
    for case in cheapest_with_each_kind(family).values():
        base, adapted = llm.generate([case.prompt] * 2, case.sampling, lora_request=[None, adapter], use_tqdm=False)
        case.check(base)
        got, wanted = adapted.outputs[0], case.run(merged).outputs[0]
        assert got.token_ids == wanted.token_ids
        assert got.cumulative_logprob == pytest.approx(wanted.cumulative_logprob, abs=2e-3)
        assert got.cumulative_logprob != pytest.approx(base.outputs[0].cumulative_logprob, abs=1e-2)


def test_what_cannot_be_applied_is_refused_by_name(llm, tmp_path):
    stray = {"nowhere.lora_A.weight": torch.ones(RANK, 4), "nowhere.lora_B.weight": torch.ones(4, RANK)}
    with pytest.raises(InputError, match=r"cannot be applied.*nowhere\.lora_A"):
        llm.generate("Hello", lora_request=save_adapter(tmp_path / "stray", stray))
    with pytest.raises(InputError, match="use_dora"):
        llm.generate("Hello", lora_request=save_adapter(tmp_path / "dora", stray, use_dora=True))


def test_an_adapter_that_relies_on_tying_is_refused(tmp_path):
    tied = pack("qwen2-vl")
    embedding = {"model.embed_tokens.weight": load_file(tied.model / "model.safetensors")["model.embed_tokens.weight"]}
    with pytest.raises(InputError, match="ensure_weight_tying"):
        tied.llm().generate("Hello", lora_request=save_adapter(tmp_path / "tied", embedding, ensure_weight_tying=True))
