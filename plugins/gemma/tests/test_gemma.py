"""Tiny random Gemmas give transformers' outputs, however they are saved or run, and the published ones start."""

import json
import math
import os
import shutil
from contextlib import nullcontext
from functools import cache
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from conformance import TOLERANCE, image, media, pack, published
from conformance.families import checkpoint_in, modality_of, size_of
from gpu.pretend import PretendedGpu
from omnizoo import LLM, CheckpointError, EngineArgs, InputError, LoRARequest, SamplingParams, StructuredOutputsParams
from omnizoo.model.encoder import encode_pieces
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.loading.store import StoredTensors
from omnizoo.model.model import Model
from omnizoo.plugin import Audio, AudioSize, Budget, Clip, ImageSize, ReferenceKernels, VideoSize
from omnizoo.plugin.discovery import Plugins
from omnizoo.startup.config import configure
from omnizoo.testing import check_plugin, compare_with_transformers, make_tiny_checkpoint

NAMES = ("gemma3", "gemma4-e", "gemma4-moe")
THOROUGH = os.environ.get("OMNIZOO_TEST_ALL_CASES") == "1"
thorough = pytest.mark.skipif(not THOROUGH, reason="set OMNIZOO_TEST_ALL_CASES=1")
GREEDY = SamplingParams(temperature=0, max_tokens=4, logprobs=0, ignore_eos=True)
PUBLISHED = [
    ("gemma3", "config.json", 4_300_079_472),
    ("gemma3", "config-27b.json", 27_432_406_640),
    ("gemma4-e", "config.json", 5_123_178_979),
    ("gemma4-e", "config-e4b.json", 7_996_157_418),
    ("gemma4-moe", "config.json", 25_805_936_206),
    ("gemma4-moe", "config-31b.json", 31_273_088_876),
]


@cache
def engine(name):
    return pack(name).llm(enable_lora=True)


def reference(name):
    import transformers

    kind = (
        transformers.Gemma3ForConditionalGeneration if name == "gemma3" else transformers.Gemma4ForConditionalGeneration
    )
    return kind.from_pretrained(pack(name).model, dtype=torch.float32).requires_grad_(False)


def without_weights(name, folder):
    (pack(name).copy(folder) / "model.safetensors").unlink()
    return folder


def check(name, case_name, llm):
    case = pack(name).cases[case_name]
    case.check(case.run(llm))


def assert_as(model, output):
    answer = output.outputs[0]
    logits = model(input_ids=torch.tensor([[*output.prompt_token_ids, *answer.token_ids[:-1]]])).logits
    logprobs, tokens = logits[0, -len(answer.token_ids) :].log_softmax(-1).max(-1)
    assert list(answer.token_ids) == tokens.tolist()
    assert answer.cumulative_logprob == pytest.approx(logprobs.sum().item(), abs=TOLERANCE)


@pytest.mark.parametrize("name", NAMES)
def test_the_pack(name):
    for case in pack(name).cases:
        check(name, case, engine(name))


@pytest.mark.parametrize("name", NAMES if THOROUGH else ["gemma4-e"])
def test_the_pack_on_the_reference_kernels(name):
    llm = pack(name).llm(kernels="reference")
    for case in pack(name).cases if THOROUGH else ["multi-turn-chat"]:
        check(name, case, llm)


@thorough
@pytest.mark.parametrize("name", NAMES)
def test_the_pack_on_two_ranks(name):
    with pack(name).llm(tensor_parallel_size=2) as llm:
        for case in pack(name).cases:
            check(name, case, llm)


@thorough
@pytest.mark.parametrize("name", NAMES)
def test_the_contract(name):
    check_plugin(pack(name).model)


def test_gemma_3_decodes_in_one_native_call(monkeypatch):
    monkeypatch.setattr("omnizoo.plugin.Attention.branch", lambda *_: pytest.fail("A block ran by itself."))
    check("gemma3", "long", engine("gemma3"))


@pytest.mark.parametrize("name", NAMES)
def test_expanded_sizes(name):
    modalities = {modality.kind: modality for modality in Plugins().family(checkpoint_in(pack(name).model)).modalities}
    for entry in pack(name).json("expanded-sizes.json"):
        if "samples" in entry:
            kind, size = "audio", AudioSize(num_samples=entry["samples"])
        elif "frames" in entry:
            kind, size = "video", VideoSize(width=entry["width"], height=entry["height"], num_frames=entry["frames"])
        else:
            kind, size = "image", ImageSize(width=entry["width"], height=entry["height"])
        options = modalities[kind].options.updated(entry["mm_processor_kwargs"])
        with nullcontext() if entry["tokens"] else pytest.raises(InputError, match="at least 161 samples"):
            assert modalities[kind].layout(size, options, Budget()).num_rows == entry["tokens"], entry


@pytest.mark.parametrize("name", NAMES)
def test_as_transformers_saves_it_today_whole_and_the_decoder_alone(name, tmp_path):
    import transformers

    model = reference(name)
    model.save_pretrained(without_weights(name, tmp_path / "whole"), save_original_format=False)
    check(name, "multi-turn-chat", pack(name).llm(tmp_path / "whole"))
    kind = transformers.Gemma3ForCausalLM if name == "gemma3" else transformers.Gemma4ForCausalLM
    alone = kind(model.config.text_config)
    alone.model.load_state_dict(model.model.language_model.state_dict())
    alone.save_pretrained(without_weights(name, tmp_path / "alone"))
    llm = pack(name).llm(tmp_path / "alone")
    check(name, "text-only", llm)
    with pytest.raises(InputError, match="takes no image"):
        check(name, "one-image", llm)


@thorough
@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gemma3", {"sliding_window_pattern": 2, "rope_local_base_freq": 300.0, "rope_scaling": None}),
        ("gemma4-e", {"use_bidirectional_attention": "vision", "attention_k_eq_v": True}),
        ("gemma4-moe", {"enable_moe_block": False}),
    ],
)
def test_other_sizes_and_settings(name, changes, tmp_path):
    folder = make_tiny_checkpoint(pack(name).model, tmp_path / "tiny", overrides={"text_config": changes})
    content = [{"type": "image", "image": image("wide.png")}, {"type": "text", "text": "Count the boats."}]
    assert "logits" in compare_with_transformers(folder, [{"role": "user", "content": content}]).partition(".")[0]


@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gemma3", {"target_modules": ["q_proj", "v_proj", "down_proj"]}),
        ("gemma4-e", {"target_modules": r".*language_model.*(_proj|_gate|_projection)"}),
        (
            "gemma4-moe",
            {
                "target_modules": r".*language_model.*(k_proj|router\.proj)",
                "target_parameters": ["experts.gate_up_proj", "experts.down_proj"],
            },
        ),
    ],
)
def test_an_adapter_from_peft_beside_the_base(name, targets, tmp_path):
    from peft import LoraConfig, get_peft_model

    torch.manual_seed(0)
    model, case = get_peft_model(reference(name), LoraConfig(r=3, **targets)), pack(name).cases["text-only"]
    for parameter in filter(lambda parameter: parameter.requires_grad, model.parameters()):
        parameter.requires_grad_(False).normal_(0, 0.05)
    model.save_pretrained(tmp_path)
    adapters = [None, LoRARequest("peft", 1, str(tmp_path))]
    base, adapted = engine(name).generate([case.prompt] * 2, case.sampling, lora_request=adapters)
    case.check(base)
    assert_as(model.merge_and_unload(), adapted)
    assert adapted.outputs[0].cumulative_logprob != pytest.approx(base.outputs[0].cumulative_logprob, abs=0.05)


@pytest.mark.parametrize("name", NAMES)
def test_a_second_question_and_a_session_compute_only_what_is_new(name):
    llm, picture = engine(name), {"type": "image", "image": image("frame1.png")}
    llm.chat([{"role": "user", "content": [picture, "What is this?"]}], GREEDY)
    (second,) = llm.chat([{"role": "user", "content": [picture, "Why?"]}], GREEDY)
    assert len(second.prompt_token_ids) - second.num_cached_tokens < 32
    with llm.session() as session:
        session.append({"role": "user", "content": [picture]})
        session.append({"role": "user", "content": "Why?"})
        streamed = session.generate(GREEDY)
    assert len(streamed.prompt_token_ids) - streamed.num_cached_tokens < 32
    assert streamed.prompt_token_ids == second.prompt_token_ids
    assert streamed.outputs[0].cumulative_logprob == pytest.approx(second.outputs[0].cumulative_logprob, abs=1e-4)


@pytest.mark.parametrize("length", [161, 320, 321, 5000])
def test_the_spectrogram_is_that_of_transformers(length):
    from transformers import Gemma4AudioFeatureExtractor

    samples, sounds = media("audio", "short.flac")[0][-length:], modality_of(pack("gemma4-e").model, "audio")
    layout = sounds.layout(AudioSize(num_samples=length), sounds.options, Budget())
    (piece,) = sounds.preprocess(Audio(samples, 16000), layout)
    wanted = Gemma4AudioFeatureExtractor()([samples])
    np.testing.assert_allclose(piece.values, wanted["input_features"][0][wanted["input_features_mask"][0]], atol=1e-4)
    (rows,) = engine("gemma4-e").encode({"audio": (samples, 16000)})["audio"]["audio_embeds"]
    assert len(rows) == layout.num_rows == math.ceil(len(piece.values) / 4) and rows.isfinite().all()


def test_a_long_sound_is_cut_with_a_warning():
    sounds = modality_of(pack("gemma4-e").model, "audio")
    assert "first 30 s of 40 s" in sounds.layout(AudioSize(num_samples=640_000), sounds.options, Budget()).warnings[0]


def test_a_budget_takes_crops_tokens_and_frames_and_says_so():
    crops, pictures = (modality_of(pack(name).model, "image") for name in NAMES[:2])
    videos, wide = modality_of(pack("gemma4-e").model, "video"), ImageSize(width=2048, height=512)
    clip = VideoSize(width=99, height=99, num_frames=9, timestamps=tuple(range(0, 90, 10)))
    layouts = [
        crops.layout(wide, crops.options.updated({"do_pan_and_scan": True}), Budget(max_rows=250)),
        pictures.layout(wide, pictures.options, Budget(max_rows=40)),
        videos.layout(clip, videos.options, Budget(max_rows=200)),
    ]
    assert [(layout.num_rows, len(layout.warnings)) for layout in layouts] == [(3 * 81, 1), (3 * 12, 1), (3 * 64, 1)]
    assert [part for part in videos.replace(layouts[2], 0) if ":" in str(part)] == ["00:00 ", "00:40 ", "01:20 "]


def test_a_file_gives_the_first_frame_of_32_equal_parts():
    videos = modality_of(pack("gemma4-e").model, "video")
    choice = videos.choose_frames(Clip(num_frames=640, duration=64.0), videos.options)
    assert (choice.count, choice.start, choice.stop) == (32, 0, 62)


def test_embeddings_that_describe_no_item_are_refused():
    rows = torch.zeros(100, 96)
    for name, prompt, data, fault in [
        ("gemma3", "<start_of_image>", {"image": {"image_embeds": [rows]}}, "81 rows for a picture"),
        ("gemma4-e", "<|video|>", {"video": {"video_embeds": [rows]}}, "timestamps"),
        ("gemma4-e", "<|video|>", {"video": {"video_embeds": [rows], "timestamps": [[0, 1, 2]]}}, "timestamps"),
    ]:
        with pytest.raises(InputError, match=fault):
            engine(name).generate({"prompt": prompt, "multi_modal_data": data})


@pytest.mark.parametrize(
    ("name", "section", "change"),
    [
        ("gemma3", "text_config", {"use_bidirectional_attention": True}),
        ("gemma3", "text_config", {"attn_logit_softcapping": 50.0}),
        ("gemma4-e", "text_config", {"use_bidirectional_attention": "all"}),
        ("gemma4-e", "text_config", {"num_kv_shared_layers": 7}),
        ("gemma4-e", "text_config", {"per_layer_config": {"1": {"sliding_window": 4}}}),
        ("gemma4-e", "audio_config", {"attention_context_right": 2}),
        ("gemma4-moe", "text_config", {"top_k_experts": None}),
    ],
    ids=str,
)
def test_other_arithmetic_is_refused_by_name(name, section, change):
    with pytest.raises(CheckpointError, match=next(iter(change))):
        LLM(pack(name).model, hf_overrides={section: change})


@pytest.mark.parametrize("name", NAMES if THOROUGH else ["gemma4-e"])
def test_in_bfloat16_the_embedding_is_scaled_as_in_transformers_and_the_towers_run(name):
    checkpoint, kernels = checkpoint_in(pack(name).model), ReferenceKernels(torch.device("cpu"), torch.bfloat16)
    blueprint = Blueprint(Plugins().family(checkpoint), checkpoint, dummy=False)
    model, tokens = Model(blueprint, list(blueprint.encoders), kernels, torch.bfloat16), torch.arange(600)
    _, embedding = blueprint.architecture.blocks[0]
    rows = embedding.forward(model.base.decoder[0], tokens, SimpleNamespace(media_rows=()), ())
    assert torch.equal(rows, reference(name).bfloat16().get_input_embeddings()(tokens))
    for kind, item in [("image", image("wide.png")), ("audio", Audio(*media("audio", "short.flac")))]:
        if kind in model.base.encoders:
            modality = modality_of(pack(name).model, kind)
            size = size_of(item) if kind == "image" else AudioSize(num_samples=len(item.samples))
            pieces = list(modality.preprocess(item, modality.layout(size, modality.options, Budget())))
            (got,) = encode_pieces(model.base.encoders[kind], pieces, kernels)
            (wanted,) = engine(name).encode({kind: item})[kind][f"{kind}_embeds"]
            assert got.dtype == torch.bfloat16 and (got - wanted).norm() < 0.1 * wanted.norm()


def test_gemma_3_refuses_to_compute_in_float16(monkeypatch):
    assert configure(EngineArgs(str(pack("gemma3").model), device="cpu", dtype="float16")).precision.matrices
    with PretendedGpu().installed(monkeypatch), pytest.raises(InputError, match=r"overflows float16.*bfloat16"):
        LLM(pack("gemma3").model, dtype="float16")


@pytest.mark.parametrize(("name", "config", "num_values"), PUBLISHED)
def test_the_published_settings_start_with_their_tensors(name, config, num_values, tmp_path):
    for folder in (pack(name).folder / "files", published(name)):  # the former has what the latter lacks
        shutil.copytree(folder, tmp_path, dirs_exist_ok=True, copy_function=shutil.copyfile)
    shutil.copyfile(published(name) / config, tmp_path / "config.json")
    started = configure(EngineArgs(str(tmp_path), memory="140GiB"), needs_weights=False)
    assert started.plan.max_model_len >= 131072 and not started.family.decoder.unhandled_keys
    shapes = started.blueprint.shapes
    # The small ones also store keys' and values' weights that nothing reads.
    assert 0.99 * num_values < sum(map(math.prod, shapes.values())) <= num_values
    if config == "config.json":
        lines = (line.split(" ", 1) for line in (tmp_path / "tensor-shapes.txt").read_text().splitlines())
        stored = {name: tuple(json.loads(shape)) for name, shape in lines}
        files = SimpleNamespace(shapes=stored, dtypes=dict.fromkeys(stored, torch.bfloat16))
        tensors = StoredTensors(files, started.family.aliases)
        tensors.separate(started.blueprint.tensors.experts)
        tensors.check(shapes, started.family.unused_tensors, name)


@pytest.mark.parametrize("name", NAMES)
def test_the_published_templates_get_all_of_a_system_message_and_one_bos(name):
    files, messages = published(name), [{"role": "system", "content": ["Be brief.", "Be kind."]}]
    template = checkpoint_in(files).chat_template()
    (output,) = engine(name).chat([*messages, {"role": "user", "content": "Hi"}], GREEDY, chat_template=template)
    text = engine(name).get_tokenizer().decode(output.prompt_token_ids)
    assert text.count("<bos>") == 1 and "Be brief.\nBe kind." in text


@pytest.mark.parametrize("name", NAMES[1:])
@pytest.mark.parametrize(("said", "ending"), [(None, "<tool_response|>"), ("Wait.", "<turn|>\n<|turn>model\n")])
def test_the_model_has_the_word_after_a_tools_result(name, said, ending):
    call = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": '{"zone": "UTC"}'}}
    messages = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": said, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "noon"},
    ]
    (output,) = engine(name).chat(messages, GREEDY, chat_template=checkpoint_in(published(name)).chat_template())
    text = engine(name).get_tokenizer().decode(output.prompt_token_ids)
    assert '<|tool_call>call:clock{zone:<|"|>UTC<|"|>}<tool_call|>' in text and text.endswith(ending)


@pytest.mark.parametrize("name", NAMES[1:])
def test_what_the_model_said_after_a_result_stays_in_the_turn_that_it_was_given(name):
    options = {"chat_template": checkpoint_in(published(name)).chat_template(), "sampling_params": GREEDY}
    calls, result = [{"function": {"name": "clock", "arguments": "{}"}}], {"role": "tool", "content": "noon"}
    asked = [
        {"role": "user", "content": "Time?"},
        {"role": "assistant", "content": "Wait.", "tool_calls": calls},
        result,
    ]
    first = engine(name).chat(asked, **options)[0].prompt
    again = engine(name).chat([*asked, {"role": "assistant", "tool_calls": calls}, result], **options)[0].prompt
    assert again.startswith(first + "<|tool_call>") and again.endswith("<tool_response|>")
    answered = [*asked, {"role": "assistant", "content": "Noon."}]
    assert engine(name).chat(answered, add_generation_prompt=False, **options)[0].prompt == first + "Noon.<turn|>\n"


@pytest.mark.parametrize(
    ("roles", "turns"),
    [
        (["system"], ["user\n0"]),
        (["system", "developer", "user"], ["user\n0\n\n1\n\n2"]),
        (["system", "assistant", "user"], ["user\n0", "model\n1", "user\n2"]),
    ],
)
def test_gemma_3_hears_its_system_messages_whatever_follows(roles, turns):
    (output,) = engine("gemma3").chat([{"role": role, "content": str(i)} for i, role in enumerate(roles)], GREEDY)
    written = "".join(f"<start_of_turn>{turn}<end_of_turn>\n" for turn in turns)
    assert output.prompt == f"<bos>{written}<start_of_turn>model\n"


@pytest.mark.parametrize("name", NAMES[:2])
def test_a_raw_prompt_is_warned_of_unless_it_gets_one_bos(name):
    outputs, bos = engine(name).generate(["Hi", "<bos>Hi"], GREEDY), engine(name).get_tokenizer().bos_token_id
    assert sorted((o.prompt_token_ids.count(bos) != 1, len(o.warnings)) for o in outputs) == [(False, 0), (True, 1)]


def test_a_grammar_takes_the_added_runs_of_spaces_for_spaces():
    run = engine("gemma3").get_tokenizer().convert_tokens_to_ids("\u2581" * 2)
    constraint = StructuredOutputsParams(regex=".{4}")
    params = SamplingParams(temperature=0, logit_bias={run: 100}, structured_outputs=constraint)
    answer = engine("gemma3").generate("Hi", params)[0].outputs[0]
    assert (list(answer.token_ids[:2]), answer.text) == ([run, run], "    ")
