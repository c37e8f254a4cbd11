"""Tiny random GLM-4.1V and GLM-OCR give transformers' outputs, however they are saved, and the published ones start."""

import json
import shutil
from functools import cache

import numpy as np
import PIL.Image
import pytest
from safetensors.torch import load_file, save_file

from conformance import BACK_ENDS, TOLERANCE, image, pack, published
from conformance.families import modality_of, prompt_builder
from omnizoo import LLM, CheckpointError, SamplingParams
from omnizoo.cli import main
from omnizoo.plugin import Clip, FrameChoice
from omnizoo.prompt.inputs import read_prompt

NAMES = ("glm-4.1v", "glm-ocr")
GLM, OCR = map(pack, NAMES)
IMAGE, VIDEO = (f"<|begin_of_{kind}|><|{kind}|><|end_of_{kind}|>" for kind in ("image", "video"))
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
PROCESSORS = {"Glm4vProcessor": "GLM-4.1V", "Glm46VProcessor": "GLM-4.6V-Flash"}


@pytest.fixture(scope="module")
def engine():
    return cache(lambda name: pack(name).llm())


def rewrite(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def with_processor(name, folder):
    rewrite(GLM.copy(folder) / "preprocessor_config.json", processor_class=name)
    return folder


def assert_it_passes(family, folder, case="one-image"):
    family.cases[case].check(family.cases[case].run(family.llm(folder)))


@pytest.mark.parametrize("kernels", BACK_ENDS)
@pytest.mark.parametrize("name", NAMES)
def test_the_pack(name, kernels):
    llm = pack(name).llm(kernels=kernels)
    for case in pack(name).cases.values() if kernels == "cpu" else [pack(name).cases["multi-turn-chat"]]:
        case.check(case.run(llm))


def test_the_first_releases_flat_config(tmp_path):
    shutil.copyfile(GLM.folder / "flat/config.json", GLM.copy(tmp_path) / "config.json")
    assert_it_passes(GLM, tmp_path, "multi-turn-chat")


@pytest.mark.parametrize(
    ("name", "wrapper"), [("glm-4.1v", "Glm4vConfig"), *((name, "Glm46VConfig") for name in NAMES)]
)
def test_a_config_as_transformers_saves_it(name, wrapper, tmp_path):
    import transformers

    config = pack(name).json("files/config.json")
    del config["model_type"]
    getattr(transformers, wrapper)(**config).save_pretrained(pack(name).copy(tmp_path))
    assert_it_passes(pack(name), tmp_path)


def test_tensors_under_the_older_names(tmp_path):
    tensors = load_file(OCR.model / "model.safetensors")
    renamed = {
        k.replace("model.language_model", "model").replace("model.visual", "visual"): v for k, v in tensors.items()
    }
    save_file(renamed, OCR.copy(tmp_path) / "model.safetensors")
    assert_it_passes(OCR, tmp_path)


def test_without_processor_files_the_published_settings_serve(tmp_path):
    for file in GLM.copy(tmp_path).glob("*preprocessor_config.json"):
        file.unlink()
    assert_it_passes(GLM, tmp_path, "video")


@pytest.mark.parametrize("processor", PROCESSORS)
def test_expanded_sizes_and_times(processor, tmp_path, engine):
    builder, tokenizer = prompt_builder(with_processor(processor, tmp_path)), engine("glm-4.1v").get_tokenizer()
    for entry in GLM.json("expanded-sizes.json"):
        wanted = IMAGE.replace("<|image|>", "<|image|>" * (entry["tokens"] // entry["grid_thw"][0]))
        prompt, media = IMAGE, {"image": PIL.Image.new("1", (entry["width"], entry["height"]))}
        if "frames" in entry:
            shape = (entry["frames"], entry["height"], entry["width"], 3)
            prompt, media = VIDEO, {"video": np.broadcast_to(np.uint8(0), shape)}
            wanted = VIDEO.replace("<|video|>", "".join(wanted + time for time in entry["timestamps"][processor]))
        built = builder.build(read_prompt({"prompt": prompt, "multi_modal_data": media}, entry["mm_processor_kwargs"]))
        assert list(built.token_ids) == tokenizer.encode(wanted), entry


@pytest.mark.parametrize(("processor", "name"), PROCESSORS.items())
def test_the_processor_names_the_model_in_the_newer_files_too(processor, name, tmp_path, capsys):
    old = GLM.copy(tmp_path) / "preprocessor_config.json"
    settings = {"processor_class": processor, "image_processor": json.loads(old.read_text())}
    old.unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps(settings))
    assert main(["inspect", str(tmp_path), "--memory", "16GiB", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["family"] == name


@pytest.mark.parametrize(
    ("name", "seconds", "fps", "count", "stop"),
    [
        ("glm-4.1v", 0.2, None, 1, 0),
        ("glm-4.1v", 10.4, None, 20, 9.5),
        ("glm-4.1v", 10, 1, 10, 9),
        ("glm-4.1v", 400, None, 600, None),
        ("glm-ocr", 30, None, 180, 179 / 6),
        ("glm-ocr", 31, None, 62, 30.5),
        ("glm-ocr", 301, None, 301, 300),
        ("glm-ocr", 10, 1, 10, 9),
        ("glm-ocr", 3000, None, 640, None),
    ],
)
def test_the_frames_taken_from_a_file(name, seconds, fps, count, stop):
    videos, clip = modality_of(pack(name).model, "video"), Clip(num_frames=int(30 * seconds), duration=seconds)
    assert videos.choose_frames(clip, videos.options.updated({"fps": fps})) == FrameChoice(count=count, stop=stop)


def test_a_file_gives_what_its_frames_give(engine, tmp_path):
    frames, llm = [image(f"frame{index}.png") for index in range(6)], engine("glm-4.1v")
    frames[0].save(tmp_path / "clip.png", save_all=True, append_images=frames[1:], duration=500)
    case = GLM.cases["video"]
    prompt = {"prompt": case.prompt["prompt"], "multi_modal_data": {"video": tmp_path / "clip.png"}}
    case.check(llm.generate(prompt, case.sampling)[0])


@pytest.mark.parametrize("name", NAMES)
def test_a_second_question_is_cheap_and_a_session_gives_the_same(name, engine):
    llm, picture = engine(name), {"type": "image", "image": image("tall.png")}
    chat = [{"role": "user", "content": [picture, "Read it."]}]
    (first,) = llm.chat(chat, GREEDY)
    (second,) = llm.chat([{"role": "user", "content": [picture, "Count its lines."]}], GREEDY)
    assert second.num_cached_tokens > second.items[0].tokens - 16
    with llm.session() as session:
        session.append({"role": "user", "content": [picture]})
        session.append({"role": "user", "content": "Read it."})
        streamed = session.generate(GREEDY)
    assert (streamed.prompt_token_ids, streamed.outputs[0].token_ids) == (
        first.prompt_token_ids,
        first.outputs[0].token_ids,
    )
    assert streamed.outputs[0].cumulative_logprob == pytest.approx(first.outputs[0].cumulative_logprob, abs=TOLERANCE)


@pytest.mark.parametrize("name", NAMES)
def test_the_published_template_writes_every_role_as_the_packs_does(name, engine):
    template, llm = (published(name) / "chat_template.jinja").read_text(), engine(name)
    turns = [("system", "Be short."), ("user", "Hello"), ("assistant", "Yes?"), ("user", "Go on")]
    chat = [{"role": role, "content": text} for role, text in turns]
    chat[1]["content"] = [{"type": "image", "image": image("tiny.png")}, "Hello"]
    ours, theirs = (llm.chat(chat, GREEDY, chat_template=source)[0].prompt_token_ids for source in (None, template))
    assert llm.get_tokenizer().decode(theirs) == llm.get_tokenizer().decode(ours)


def test_a_template_that_reads_only_the_users_parts_gets_the_others_as_text(engine):
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}{% for p in m.content %}[{{ p.text }}]{% endfor %}"
        "{% else %}{{ m.content }}{% endif %}{% endfor %}"
    )
    chat = [{"role": role, "content": role} for role in ("system", "user", "assistant", "user")]
    (output,) = engine("glm-ocr").chat(chat, GREEDY, chat_template=template)
    assert engine("glm-ocr").get_tokenizer().decode(output.prompt_token_ids) == "system[user]assistant[user]"


def test_users_may_type_nothink(engine):
    llm = engine("glm-ocr")
    (output,) = llm.chat([{"role": "user", "content": "Why?/nothink"}], GREEDY)
    assert llm.get_tokenizer().convert_tokens_to_ids("/nothink") in output.prompt_token_ids


def test_glm_4_1v_stops_at_the_end_of_its_answer_whatever_the_files_say(tmp_path):
    (GLM.copy(tmp_path) / "generation_config.json").unlink()
    rewrite(tmp_path / "config.json", text_config=GLM.json("files/config.json")["text_config"] | {"eos_token_id": None})
    llm = GLM.llm(tmp_path)
    for token in llm.get_tokenizer().encode("</answer><|user|><|observation|>"):
        (output,) = llm.generate("Hello", SamplingParams(max_tokens=3, logit_bias={token: 100}))
        assert output.outputs[0].finish_reason == "stop"


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "glm4v_moe"}, "glm4v_moe"),
        ({"model_type": "glm46v", "text_config": {"model_type": "glm4v_moe_text"}}, "glm4v_moe"),
        ({"text_config": {"rope_parameters": {"mrope_section": None}}}, "mrope_section"),
        ({"vision_config": {"out_hidden_size": 96}}, "out_hidden_size"),
        ({"vision_config": {"patch_size": 16}}, "patch_size"),
    ],
    ids=str,
)
def test_what_is_not_served_is_refused_by_name(change, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        LLM(GLM.model, hf_overrides=change)


def test_another_processor_is_refused_by_name(tmp_path):
    with pytest.raises(CheckpointError, match="GlmImageProcessor is not supported"):
        LLM(with_processor("GlmImageProcessor", tmp_path))


@pytest.mark.parametrize(
    ("name", "context", "parameters"),
    [("glm-4.1v", 65536, 10_292_777_472), ("glm-ocr", 131072, 1_107_405_824)],  # without the drafting layer
)
def test_the_published_settings_start_with_their_parameters(name, context, parameters, capsys):
    assert main(["inspect", str(published(name)), "--memory", "70GiB", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["max_model_len"] == context
    assert report["weight_bytes"] == pytest.approx(2 * parameters, rel=0.01)
