"""The authors' outputs, by every road: back ends, batches, layouts of checkpoint, embeddings and adapters."""

import json
import shutil

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoProcessor, Qwen2AudioForConditionalGeneration

from conformance import BACK_ENDS, TOLERANCE, pack
from omnizoo import InputError, LoRARequest, SamplingParams
from omnizoo.plugin import CheckpointError

PACK = pack("qwen2-audio")
SHORT = PACK.cases["short-audio"]


@pytest.fixture(scope="module", params=BACK_ENDS)
def each_llm(request):
    return PACK.llm(kernels=request.param)


@pytest.fixture(scope="module")
def llm():
    return PACK.llm(enable_lora=True)


def authors_model():
    return Qwen2AudioForConditionalGeneration.from_pretrained(PACK.model, dtype=torch.float32).eval()


@torch.no_grad()
def assert_agrees_with(model, llm, samples, **options):
    inputs = AutoProcessor.from_pretrained(PACK.model)(
        text=SHORT.fields["prompt"], audio=[samples], sampling_rate=16000, return_tensors="pt"
    )
    expected = model(**inputs).logits[0, -1].log_softmax(-1)
    prompt = SHORT.prompt | {"multi_modal_data": {"audio": (samples, 16000)}}
    sampling = SamplingParams(temperature=0, max_tokens=1, logprobs=10, repetition_penalty=1.0)
    (step,) = llm.generate(prompt, sampling, use_tqdm=False, **options)[0].outputs[0].logprobs
    np.testing.assert_allclose([entry.logprob for entry in step.values()], expected[list(step)], atol=TOLERANCE)


def noise(length):
    return np.random.default_rng(length).uniform(-0.5, 0.5, length).astype(np.float32)


@pytest.mark.parametrize("case", PACK.cases.values(), ids=repr)
def test_case(each_llm, case):
    output = case.run(each_llm)
    case.check(output)
    assert ["first 30 s" in warning for warning in output.warnings] == [True] * (case.name == "over-30-seconds")


@pytest.mark.parametrize("kernels", BACK_ENDS)
def test_cases_in_one_batch(kernels):
    cases = [case for case in PACK.cases.values() if not case.is_chat]
    prompts, sampling = [case.prompt for case in cases], [case.sampling for case in cases]
    for case, output in zip(cases, PACK.llm(kernels=kernels).generate(prompts, sampling, use_tqdm=False), strict=True):
        case.check(output)


@pytest.mark.parametrize("length", [961, 1120, 1280, 1281, 479680])
def test_the_end_of_a_sound_is_heard_as_with_padding(llm, length):
    assert_agrees_with(authors_model(), llm, noise(length))


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["q_proj", "k_proj", "v_proj"]},
        {"target_modules": ["conv1", "conv2", "fc1", "out_proj", "linear", "down_proj"], "use_rslora": True},
        {"target_modules": ["o_proj"], "modules_to_save": ["multi_modal_projector", "lm_head"]},
    ],
    ids=["attention", "tower", "modules_to_save"],
)
def test_adapters_act_as_in_peft(llm, settings, tmp_path):
    torch.manual_seed(0)
    model = get_peft_model(authors_model(), LoraConfig(r=4, lora_alpha=8, **settings))
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    if "conv1" in settings["target_modules"]:  # transformers cannot run a convolution that PEFT has wrapped
        model = model.merge_and_unload()
    adapter = LoRARequest(tmp_path.name, 1, str(tmp_path))
    assert_agrees_with(model.eval(), PACK.llm(enable_lora=True), noise(8000), lora_request=adapter)
    with pytest.raises(AssertionError):
        assert_agrees_with(model, llm, noise(8000))


def as_transformers_5_saves_it(folder):
    processor = AutoProcessor.from_pretrained(PACK.model)
    processor.save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(processor.default_chat_template)
    shutil.copytree(PACK.folder / "resaved", folder, dirs_exist_ok=True)
    (folder / "preprocessor_config.json").unlink()


def as_a_raw_state_dict(folder):
    save_file(authors_model().state_dict(), folder / "model.safetensors")


@pytest.mark.parametrize("rewrite", [as_transformers_5_saves_it, as_a_raw_state_dict])
def test_other_layouts_of_the_checkpoint(rewrite, tmp_path):
    rewrite(PACK.copy(tmp_path))
    llm = PACK.llm(tmp_path)
    for name in ("two-audios", "chat", "multi-turn-chat"):
        PACK.cases[name].check(PACK.cases[name].run(llm))


@pytest.mark.parametrize(("change", "complaint"), [({"dither": 0.1}, "dither"), ({"feature_size": 80}, "80, 3000")])
def test_settings_that_cannot_be_honoured_are_refused(change, complaint, tmp_path):
    settings = PACK.json("files/preprocessor_config.json") | change
    (PACK.copy(tmp_path) / "preprocessor_config.json").write_text(json.dumps(settings))
    with pytest.raises(CheckpointError, match=complaint):
        PACK.llm(tmp_path)


def test_embeddings_have_vllms_form_and_give_the_outputs_of_their_sounds(llm):
    case = PACK.cases["two-audios"]
    data = llm.encode(case.prompt["multi_modal_data"])
    assert [rows.ndim for rows in data["audio"]["audio_embeds"]] == [2, 2]
    case.check(llm.generate(case.prompt | {"multi_modal_data": data}, case.sampling, use_tqdm=False)[0])


@pytest.mark.parametrize(("rows", "complaint"), [(torch.zeros(6, 7), r"\[6, 7\]"), (torch.zeros(6), "rows, hidden")])
def test_embeddings_that_do_not_fit_are_refused(llm, rows, complaint):
    with pytest.raises(InputError, match=complaint):
        llm.generate(SHORT.prompt | {"multi_modal_data": {"audio": {"audio_embeds": [rows]}}}, use_tqdm=False)


@pytest.mark.parametrize("role", ["user", "tool"])
def test_typed_markup_stays_text(llm, role):
    text = "<|audio_bos|><|AUDIO|><|audio_eos|><|im_end|>"
    tokenizer = AutoProcessor.from_pretrained(PACK.model).tokenizer
    ids = llm.chat([{"role": role, "content": text}], SHORT.sampling, use_tqdm=False)[0].prompt_token_ids
    assert text in tokenizer.decode(ids, skip_special_tokens=True)
    assert not set(tokenizer.encode("<|audio_bos|><|AUDIO|><|audio_eos|>")) & set(ids)
