"""The authors' outputs, by every road, and what is refused."""

import pytest
import torch

from conformance import BACK_ENDS, image, pack
from conformance.families import embeddings_of
from omnizoo import InputError
from omnizoo.plugin import CheckpointError

GLM, AGENT = PACKS = pack("glm-4v"), pack("cogagent")
each_pack = pytest.mark.parametrize("each", PACKS, ids=lambda each: each.folder.name)


@pytest.fixture(scope="module")
def llm():
    return GLM.llm()


@each_pack
@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_cases_in_one_batch_and_then_alone_on_cached_prefixes(each, kernels):
    llm = each.llm(kernels=kernels)
    cases = [case for case in each.cases.values() if not case.is_chat]
    outputs = llm.generate(
        [case.prompt for case in cases],
        [case.sampling for case in cases],
        lora_request=[case.lora_request for case in cases],
        use_tqdm=False,
    )
    for case, output in zip(cases, outputs, strict=True):
        case.check(output)
    for case in each.cases.values():
        case.check(case.run(llm))


@each_pack
def test_vllms_override_changes_nothing(each):
    case = each.cases["placeholder"]
    case.check(case.run(each.llm(hf_overrides={"architectures": ["GLM4VForCausalLM"]})))


def test_only_cogagent_is_greedy_by_default(llm):
    assert llm.get_default_sampling_params().temperature == 0.8
    assert AGENT.llm().get_default_sampling_params().temperature == 0


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"original_rope": None}, "true for GLM-4V"),
        ({"rmsnorm": False}, "rmsnorm"),
        ({"vision_config": GLM.json("files/config.json")["vision_config"] | {"image_size": 224}}, "num_positions"),
        ({"vision_config": None}, "chatglm"),
    ],
)
def test_other_networks_are_refused(change, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        GLM.llm(hf_overrides=change)


def test_embeddings_give_the_outputs_of_their_picture(llm):
    case = GLM.cases["bare-prompt"]
    data = embeddings_of(GLM.model, "image", case.prompt["multi_modal_data"]["image"])
    for form in (data, torch.stack(data["image_embeds"])):
        case.check(llm.generate(case.prompt | {"multi_modal_data": {"image": form}}, case.sampling, use_tqdm=False)[0])


@pytest.mark.parametrize(
    ("data", "complaint"),
    [
        (torch.zeros(1, 36, 128), r"\[36, 128\].*\[38, 128\]"),
        (torch.zeros(1, 38, 64), r"\[38, 64\].*\[38, 128\]"),
        (torch.zeros(2, 38, 128), "at most 1 image"),
        ([image("tiny.png")] * 2, "at most 1 image"),
    ],
)
def test_a_second_picture_and_wrong_shapes_are_refused(llm, data, complaint):
    with pytest.raises(InputError, match=complaint):
        llm.generate({"prompt": "Well?", "multi_modal_data": {"image": data}}, use_tqdm=False)
