"""The authors' outputs, by every road: back ends, batches, layouts of checkpoint, and embeddings."""

import json
import shutil
from functools import cache

import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from conformance import BACK_ENDS, image, pack
from omnizoo import InputError, LoRARequest
from omnizoo.plugin import CheckpointError

PACKS = ("phi3-vision", "phi3.5-vision")
PACK = pack("phi3.5-vision")
CHEAP = PACK.cases["tags-out-of-order-crops-1"]
TOWER = "model.vision_embed_tokens.img_processor.vision_model"


@cache
def engine(name="phi3.5-vision", kernels="cpu"):
    return pack(name).llm(kernels=kernels, max_num_batched_tokens=251)


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize(("name", "case"), [(n, case) for n in PACKS for case in pack(n).cases.values()], ids=str)
def test_case(name, case, kernels):
    case.check(case.run(engine(name, kernels)))


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_both_rotary_tables_and_an_adapter_in_one_batch(kernels):
    cases = [case for case in PACK.cases.values() if not case.is_chat and case.name != "crops-16"]
    outputs = PACK.llm(kernels=kernels, max_num_batched_tokens=1500).generate(
        [case.prompt for case in cases],
        [case.sampling for case in cases],
        lora_request=[case.lora_request for case in cases],
        use_tqdm=False,
    )
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)


@pytest.mark.parametrize("twice", [True, False])
def test_the_embedding_may_be_stored_under_its_other_name(twice, tmp_path):
    tensors = load_file(PACK.model / "model.safetensors")
    tensors["model.vision_embed_tokens.wte.weight"] = tensors["model.embed_tokens.weight"].clone()
    if not twice:
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, PACK.copy(tmp_path) / "model.safetensors")
    CHEAP.check(CHEAP.run(PACK.llm(tmp_path)))


def test_an_adapter_may_cover_the_tower_layer_that_never_runs(tmp_path):
    case, tensors = PACK.cases["lora"], load_file(PACK.model / "model.safetensors")
    last = max(name for name in tensors if name.startswith(TOWER) and name.endswith("q_proj.weight"))
    module, width = f"base_model.model.{last.removesuffix('.weight')}", len(tensors[last])
    shutil.copytree(case.lora_request.lora_path, tmp_path, dirs_exist_ok=True)
    rank = json.loads((tmp_path / "adapter_config.json").read_text())["r"]
    extra = {f"{module}.lora_A.weight": torch.ones(rank, width), f"{module}.lora_B.weight": torch.ones(width, rank)}
    save_file(load_file(tmp_path / "adapter_model.safetensors") | extra, tmp_path / "adapter_model.safetensors")
    adapter = LoRARequest("whole tower", 9, str(tmp_path))
    case.check(engine().generate(case.prompt, case.sampling, lora_request=adapter, use_tqdm=False)[0])


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("embd_layer", {"hd_transform_order": "glb_sub"}),
        ("img_processor", {"layer_idx": 99}),
        ("img_processor", {"type_feature": "cls_patch"}),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(key, value, tmp_path):
    config = PACK.json("files/config.json")
    (PACK.copy(tmp_path) / "config.json").write_text(json.dumps(config | {key: config[key] | value}))
    with pytest.raises(CheckpointError, match=next(iter(value))):
        PACK.llm(tmp_path)


@pytest.mark.parametrize("form", [list, torch.stack, lambda rows: {"image_embeds": rows}])
def test_embeddings_give_the_outputs_of_their_pictures(form):
    rows = engine().encode(CHEAP.prompt["multi_modal_data"], CHEAP.options)["image"]["image_embeds"]
    prompt = CHEAP.prompt | {"multi_modal_data": {"image": form(rows)}}
    CHEAP.check(engine().generate(prompt, CHEAP.sampling, use_tqdm=False)[0])


def test_embeddings_of_another_width_are_refused():
    with pytest.raises(InputError, match=r"\[313, 7\]"):
        engine().generate(CHEAP.prompt | {"multi_modal_data": {"image": torch.zeros(2, 313, 7)}}, use_tqdm=False)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("<|image_2|><|image_1|>", "do not reorder"),
        ("<|image_1|><|image_1|>", "each of 1 to 2"),
        ("<|image_1|><|image_3|>", "each of 1 to 2"),
        ("<|image_1|>", "1 image placeholder"),
    ],
)
def test_tags_that_do_not_fit_the_pictures_are_refused(text, complaint):
    with pytest.raises(InputError, match=complaint):
        engine().count_tokens({"prompt": text, "multi_modal_data": {"image": [image("strip.png"), image("tall.png")]}})


def test_chat_puts_pictures_before_the_text():
    case = PACK.cases["chat-multi-turn-crops-1"]
    first, *others = case.messages
    messages = [first | {"content": first["content"][::-1]}, *others]
    case.check(engine().chat(messages, case.sampling, mm_processor_kwargs=case.options, use_tqdm=False)[0])


@pytest.mark.parametrize("role", ["user", "tool"])
def test_typed_markup_stays_text(role):
    text = "<|image_1|><|image|><s><|end|><|assistant|>"
    ids = engine().chat([{"role": role, "content": text}], CHEAP.sampling, use_tqdm=False)[0].prompt_token_ids
    assert text in Tokenizer.from_file(str(PACK.model / "tokenizer.json")).decode(ids, skip_special_tokens=True)
