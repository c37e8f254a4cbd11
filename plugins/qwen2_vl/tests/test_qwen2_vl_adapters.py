"""Adapters as PEFT saves them give PEFT's outputs, whichever part of the model they change."""

import pytest
import torch

from conformance import TOLERANCE, image, pack
from omnizoo import LoRARequest, SamplingParams

PROMPT = "<|vision_start|><|image_pad|><|vision_end|>What is this?"
MAX_PIXELS = 30_000
GREEDY = SamplingParams(temperature=0, max_tokens=1, logprobs=5, repetition_penalty=1.0)
ADAPTERS = {
    "all-linear": {"target_modules": "all-linear"},
    "tower": {"target_modules": r".*visual.*\.(qkv|proj|fc1|up_proj|mlp\.2)", "use_rslora": True},
    "modules-to-save": {"target_modules": ["k_proj"], "modules_to_save": ["merger", "lm_head", "norm1"]},
}


@pytest.fixture(scope="module", params=["qwen2-vl", "qwen2.5-vl"])
def base(request):
    return pack(request.param).model, pack(request.param).llm(enable_lora=True)


def trained(folder, settings):
    import peft
    import transformers

    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    torch.manual_seed(0)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("name", ADAPTERS)
def test_adapter_matches_peft(base, name, tmp_path):
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    folder, llm = base
    model, picture = trained(folder, ADAPTERS[name]), image("wide.png")
    model.save_pretrained(tmp_path)
    prompt = {"prompt": PROMPT, "multi_modal_data": {"image": picture}}
    prompt["mm_processor_kwargs"] = {"max_pixels": MAX_PIXELS}
    adapter = LoRARequest(name, list(ADAPTERS).index(name) + 1, str(tmp_path))
    plain, adapted = (llm.generate(prompt, GREEDY, lora_request=r, use_tqdm=False)[0] for r in (None, adapter))

    ids = torch.tensor([adapted.prompt_token_ids])
    pixels = Qwen2VLImageProcessorPil(min_pixels=3136, max_pixels=MAX_PIXELS)([picture], return_tensors="pt")
    with torch.no_grad():
        logits = model(input_ids=ids, mm_token_type_ids=(ids == model.config.image_token_id).int(), **pixels).logits
    values, tokens = logits[0, -1].log_softmax(-1).topk(5)
    wanted = pytest.approx(dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=TOLERANCE)
    assert top_logprobs(adapted) == wanted
    assert top_logprobs(plain) != wanted


def top_logprobs(output):
    return {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}
