"""The authors' outputs, by every road: back ends, batches, layouts of checkpoint, and embeddings."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import BACK_ENDS, pack
from conformance.families import embeddings_of
from omnizoo import InputError
from omnizoo.plugin import CheckpointError, Video

PACK, NEWER = pack("qwen2-vl"), pack("qwen2.5-vl")
both_packs = pytest.mark.parametrize("pack", [PACK, NEWER], ids=["2", "2.5"])


@pytest.fixture(scope="module", params=BACK_ENDS)
def each_llm(request):
    return {pack: pack.llm(kernels=request.param) for pack in (PACK, NEWER)}


@pytest.fixture(scope="module")
def llm():
    return PACK.llm()


@pytest.mark.parametrize(
    "case", [*PACK.cases.values(), *NEWER.cases.values()], ids=lambda c: f"{c.pack.folder.name}-{c}"
)
def test_case(each_llm, case):
    case.check(case.run(each_llm[case.pack]))


@both_packs
@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_cases_and_their_adapters_in_one_batch(pack, kernels):
    cases = [case for case in pack.cases.values() if not case.is_chat and case.name != "large-image"]
    outputs = pack.llm(kernels=kernels).generate(
        [case.prompt for case in cases],
        [case.sampling for case in cases],
        lora_request=[case.lora_request for case in cases],
        use_tqdm=False,
    )
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)


def edit_json(path, change):
    path.write_text(json.dumps(change(json.loads(path.read_text()))))


def as_transformers_5_saves_it(folder, pack=PACK):
    shutil.copytree(pack.folder / "resaved", folder, dirs_exist_ok=True)
    template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    (folder / "chat_template.jinja").write_text(template)
    for name in ("preprocessor_config.json", "chat_template.json", "vocab.json", "merges.txt"):
        (folder / name).unlink()


def as_transformers_4_57_saves_it(folder):
    text = PACK.json("files/config.json")
    del text["vision_config"]
    edit_json(folder / "config.json", lambda config: config | {"tie_word_embeddings": False, "text_config": text})
    size = {"shortest_edge": 784, "longest_edge": 7840}  # loses against the pixel keys beside it
    edit_json(folder / "preprocessor_config.json", lambda settings: settings | {"size": size})
    video = {"size": {"min_pixels": 3136, "max_pixels": 12845056}, "min_pixels": None, "max_pixels": None}
    (folder / "video_preprocessor_config.json").write_text(json.dumps(video))


def as_a_raw_state_dict(folder):
    tensors = {
        f"model.{name}" if name.startswith("visual.") else name.replace("model.", "model.language_model.", 1): tensor
        for name, tensor in load_file(PACK.model / "model.safetensors").items()
    }
    tensors["lm_head.weight"] = tensors["model.language_model.embed_tokens.weight"].clone()
    save_file(tensors, folder / "model.safetensors")


def with_the_towers_defaults_left_out(folder):
    kept = ("depth", "embed_dim", "num_heads")
    edit_json(folder / "config.json", lambda c: c | {"vision_config": {key: c["vision_config"][key] for key in kept}})


@pytest.mark.parametrize(
    "rewrite",
    [as_transformers_5_saves_it, as_transformers_4_57_saves_it, as_a_raw_state_dict, with_the_towers_defaults_left_out],
)
def test_other_layouts_of_the_checkpoint(rewrite, tmp_path):
    rewrite(PACK.copy(tmp_path))
    llm = PACK.llm(tmp_path)
    for name in ("video-then-image", "multi-turn-chat", "lora", "lora-rslora-patterns"):
        PACK.cases[name].check(PACK.cases[name].run(llm))


def test_qwen2_5_as_transformers_5_saves_it(tmp_path):
    as_transformers_5_saves_it(NEWER.copy(tmp_path), NEWER)
    llm = NEWER.llm(tmp_path)
    for name in ("partial-windows", "video-image-video", "multi-turn-chat"):
        NEWER.cases[name].check(NEWER.cases[name].run(llm))


@pytest.mark.parametrize(
    ("file", "change", "complaint"),
    [
        ("config.json", {"rope_scaling": None}, "mrope_section"),
        ("preprocessor_config.json", {"do_normalize": False}, "do_normalize"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(file, change, complaint, tmp_path):
    edit_json(PACK.copy(tmp_path) / file, lambda settings: settings | change)
    with pytest.raises(CheckpointError, match=complaint):
        PACK.llm(tmp_path)


@pytest.mark.parametrize("name", ["three-images-odd-shapes", "video-then-image"])
def test_embeddings_give_the_outputs_of_their_media(llm, name):
    case = PACK.cases[name]
    data = {
        kind: embeddings_of(PACK.model, kind, [Video(item) if kind == "video" else item for item in items])
        for kind, items in case.prompt["multi_modal_data"].items()
    }
    case.check(llm.generate(case.prompt | {"multi_modal_data": data}, case.sampling, use_tqdm=False)[0])


def test_embeddings_have_vllms_form():
    case = PACK.cases["three-images-odd-shapes"]
    data = embeddings_of(PACK.model, "image", case.prompt["multi_modal_data"]["image"])
    assert data.keys() == {"image_embeds", "image_grid_thw"}
    assert data["image_embeds"].shape == (308 + 6 + 108, 128)
    assert data["image_grid_thw"].tolist() == case.fields["debug"]["image_grid_thw"]


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (torch.zeros(1, 6, 128), "image_grid_thw"),
        ({"image_embeds": torch.zeros(5, 128), "image_grid_thw": [[1, 4, 6]]}, r"\[6\] rows.*\[5\]"),
        ({"image_embeds": torch.zeros(6, 64), "image_grid_thw": [[1, 4, 6]]}, r"\[6, 64\].*\[6, 128\]"),
        ({"image_embeds": torch.zeros(6, 128), "image_grid_thw": [[1, 3, 8]]}, "multiples of 2"),
        ({"image_embeds": torch.zeros(12, 128), "image_grid_thw": [[2, 4, 6]]}, "1 for an image"),
        ({"image_embeds": [], "image_grid_thw": [[1, 4, 6]]}, r"has \[\]"),
    ],
)
def test_embeddings_that_do_not_fit_are_refused(llm, data, complaint):
    with pytest.raises(InputError, match=complaint):
        llm.generate(PACK.cases["one-image"].prompt | {"multi_modal_data": {"image": data}}, use_tqdm=False)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_users_may_type_boxes_but_not_placeholders(llm, role):
    tokens = {token["content"]: token["id"] for token in PACK.json("files/tokenizer.json")["added_tokens"]}
    text = "<|box_start|>(1,2),(3,4)<|box_end|><|vision_start|><|image_pad|><|vision_end|>"
    ids = llm.chat([{"role": role, "content": text}], PACK.cases["chat"].sampling, use_tqdm=False)[0].prompt_token_ids
    assert {tokens["<|box_start|>"], tokens["<|box_end|>"]} <= set(ids)
    assert not {tokens["<|vision_start|>"], tokens["<|image_pad|>"]} & set(ids)
