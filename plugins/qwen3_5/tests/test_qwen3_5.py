"""Tiny random Qwen3.5 models give transformers' outputs, however they are saved, and the published ones start."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
from safetensors.torch import load_file, save_file

from conformance import BACK_ENDS, TOLERANCE, pack, published
from conformance.families import prompt_builder
from omnizoo import LLM, CheckpointError, InputError, LoRARequest, SamplingParams
from omnizoo.cli import main
from omnizoo.prompt.inputs import read_prompt
from omnizoo.testing import make_tiny_checkpoint

NAMES = ("qwen3.5", "qwen3.5-moe")
DENSE = pack("qwen3.5")


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("name", NAMES)
def test_the_pack(name, kernels):
    llm = pack(name).llm(kernels=kernels)
    for case in pack(name).cases.values() if kernels == "cpu" else [pack(name).cases["video-image-video"]]:
        case.check(case.run(llm))


def test_expanded_sizes():
    builder = prompt_builder(DENSE.model)
    for entry in DENSE.json("expanded-sizes.json"):
        kind, item = "image", PIL.Image.new("1", (entry["width"], entry["height"]))
        if "frames" in entry:
            shape = (entry["frames"], entry["height"], entry["width"], 3)
            kind, item = "video", np.broadcast_to(np.uint8(0), shape)
        prompt = {"prompt": f"<|vision_start|><|{kind}_pad|><|vision_end|>", "multi_modal_data": {kind: item}}
        given = read_prompt(prompt, entry["mm_processor_kwargs"])
        if "error" in entry:
            with pytest.raises(InputError, match=entry["error"]):
                builder.build(given)
        else:
            assert builder.build(given).spans[0].item.layout.num_rows == entry["tokens"], entry


@pytest.mark.parametrize(("name", "body"), [("qwen3.5", "model.language_model"), ("qwen3.5-moe", "model")])
def test_a_decoder_saved_alone(name, body, tmp_path):
    folder, config = pack(name).copy(tmp_path), pack(name).json("files/config.json")
    (folder / "config.json").write_text(json.dumps(config["text_config"]))
    tensors = load_file(pack(name).model / "model.safetensors")
    kept = {key.replace("model.language_model", body): value for key, value in tensors.items() if "visual" not in key}
    save_file(kept, folder / "model.safetensors")
    llm, cases = pack(name).llm(folder), pack(name).cases
    cases["text-only"].check(cases["text-only"].run(llm))
    with pytest.raises(InputError, match="takes no image"):
        cases["one-image"].run(llm)


def test_an_adapter_of_the_decoder_alone_fits_the_whole_model(tmp_path):
    llm, case, answers = DENSE.llm(enable_lora=True), DENSE.cases["one-image"], []
    for number, body in enumerate(("model", "model.language_model"), 1):
        module, folder = f"base_model.model.{body}.layers.0.linear_attn.out_proj", tmp_path / body
        folder.mkdir()
        (folder / "adapter_config.json").write_text(json.dumps({"r": 1, "lora_alpha": 1}))
        update = {f"{module}.lora_A.weight": torch.ones(1, 64) / 8, f"{module}.lora_B.weight": torch.ones(96, 1)}
        save_file(update, folder / "adapter_model.safetensors")
        (output,) = llm.generate(case.prompt, case.sampling, lora_request=LoRARequest(body, number, str(folder)))
        answers.append(output.outputs[0].cumulative_logprob)
    assert answers[0] == answers[1] != pytest.approx(sum(case.fields["logprobs"]), abs=0.05)


def test_other_sizes_as_transformers_saves_them(tmp_path):
    from transformers import AutoModelForImageTextToText

    folder = make_tiny_checkpoint(pack("qwen3.5-moe").model, tmp_path / "tiny")
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
    (output,) = LLM(folder, dtype="float32").generate("Count the boats in the harbour.", params)
    answer = output.outputs[0]
    model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        logits = model(torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])).logits
    logprobs, tokens = logits[0, -4:].log_softmax(-1).max(-1)
    assert list(answer.token_ids) == tokens.tolist()
    assert answer.cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=TOLERANCE)


def test_without_a_generation_config_the_model_card_decides(tmp_path):
    (DENSE.copy(tmp_path) / "generation_config.json").unlink()
    llm = DENSE.llm(tmp_path)
    for engine, wanted in ((llm, (0.7, 0.8, 20, 1.5)), (DENSE.llm(), (0.6, 0.95, 20, 0))):
        params = engine.get_default_sampling_params()
        assert (params.temperature, params.top_p, params.top_k, params.presence_penalty) == wanted
    for token in llm.get_tokenizer().encode("<|im_end|><|endoftext|>"):
        (output,) = llm.generate("Hello", SamplingParams(max_tokens=3, logit_bias={token: 100}))
        assert output.outputs[0].finish_reason == "stop"


def test_the_template_decides_whether_it_thinks():
    chat, params = [{"role": "user", "content": "Why?"}], SamplingParams(temperature=0, max_tokens=6, ignore_eos=True)
    plain, thinking = (pack(name).llm().chat(chat, params)[0].outputs[0] for name in NAMES)
    assert plain.text and not plain.reasoning
    assert thinking.reasoning and not thinking.text


@pytest.mark.parametrize("change", [{"attn_output_gate": False}, {"output_gate_type": "sigmoid"}], ids=str)
def test_another_gate_is_refused_by_name(change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        LLM(DENSE.model, hf_overrides={"text_config": change})


def test_the_27b_starts_from_its_settings_with_its_parameters(tmp_path, capsys):
    shutil.copytree(published("qwen3.5"), tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copyfile(tmp_path / "config-27b.json", tmp_path / "config.json")
    assert main(["inspect", str(tmp_path), "--memory", "140GiB", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["max_model_len"] == 262144
    assert report["drafting_head"]
    assert report["weight_bytes"] == pytest.approx(2 * 27_781_427_952, rel=0.02)
