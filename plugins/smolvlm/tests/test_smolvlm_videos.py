"""SmolVLM2's video against transformers, whose own video processor needs torchvision and so is not run.

Its text comes from the processor's own method, and its pixels from the Pillow image processor without splitting.
"""

import json
import random
import shutil
from types import SimpleNamespace

import numpy as np
import PIL.Image
import pytest
import torch

from conformance import BACK_ENDS, TOLERANCE, download, image
from conformance.families import embeddings_of, modality_of, size_of
from omnizoo import LLM, InputError, LoRARequest, SamplingParams
from omnizoo.plugin import Budget, Limit, Video, VideoSize

GREEDY = SamplingParams(temperature=0, max_tokens=1, logprobs=5)
FRAMES = np.stack([np.asarray(image(name).resize((150, 91))) for name in ("wide.png", "square.png")])
TIMING = {"fps": 30, "frames_indices": [45, 1900], "total_num_frames": 2000, "duration": 66.7}


@pytest.fixture(scope="module")
def published():
    return download("HuggingFaceTB/SmolVLM2-256M-Video-Instruct")


@pytest.fixture(scope="module")
def tokenizer(published):
    import transformers

    return transformers.AutoTokenizer.from_pretrained(published)


@pytest.fixture(scope="module")
def tiny(published, tmp_path_factory):
    """The folder of a random model with 4 rows to a tile of 16 pixels, and that model."""
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes["initializer_range"] = 0.2
    config = transformers.SmolVLMConfig(
        text_config=sizes | {"model_type": "llama", "vocab_size": 49280, "max_position_embeddings": 4096},
        vision_config=sizes | {"image_size": 16, "patch_size": 4},
        image_token_id=49190,
        pad_token_id=2,
    )
    torch.manual_seed(0)
    model, folder = transformers.SmolVLMForConditionalGeneration(config).eval(), tmp_path_factory.mktemp("smolvlm2")
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.json"):
        shutil.copy(published / name, folder)
    processor = {"size": {"longest_edge": 64}, "video_sampling": {"video_size": {"longest_edge": 24}}}
    (folder / "preprocessor_config.json").write_text(json.dumps(processor))
    return folder, model


@pytest.fixture(scope="module")
def llm(tiny):
    return LLM(tiny[0], dtype="float32", enable_lora=True)


def chat(video, text="What happens?", role="user"):
    return [{"role": role, "content": [{"type": "video", "video": video}, {"type": "text", "text": text}]}]


def ask(llm, video, options=None, **more):
    return llm.chat(chat(video), GREEDY, mm_processor_kwargs=options, use_tqdm=False, **more)[0]


def their_ids(tokenizer, rows, timing):
    from transformers.models.smolvlm.processing_smolvlm import DEFAULT_CHAT_TEMPLATE, SmolVLMProcessor
    from transformers.video_utils import VideoMetadata

    tokens = {name: getattr(tokenizer, name) for name in ("image_token", "fake_image_token", "global_image_token")}
    processor, inputs = SimpleNamespace(image_seq_len=rows, **tokens), {"video_metadata": [VideoMetadata(**timing)]}
    text = tokenizer.apply_chat_template(
        chat(None), chat_template=DEFAULT_CHAT_TEMPLATE, add_generation_prompt=True, tokenize=False
    )
    return tokenizer.encode(text.replace("<video>", SmolVLMProcessor.replace_video_token(processor, inputs, 0)))


def their_logprobs(model, ids, video_size, side):
    from transformers.models.smolvlm.image_processing_pil_smolvlm import SmolVLMImageProcessorPil

    processor = SmolVLMImageProcessorPil(
        do_image_splitting=False, size={"longest_edge": video_size}, max_image_size={"longest_edge": side}
    )
    pixels = processor([[PIL.Image.fromarray(frame) for frame in FRAMES]], return_tensors="pt")["pixel_values"]
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([ids]), pixel_values=pixels, logits_to_keep=1).logits
    values, tokens = logits[0, -1].log_softmax(-1).topk(5)
    return pytest.approx(dict(zip(tokens.tolist(), values.tolist(), strict=True)), abs=TOLERANCE)


def logprobs(output):
    return {token: entry.logprob for token, entry in output.outputs[0].logprobs[0].items()}


def test_real_weights_match_transformers(published, tokenizer):
    import transformers

    output, ids = ask(LLM(published, dtype="float32"), (FRAMES, TIMING)), their_ids(tokenizer, 64, TIMING)
    assert list(output.prompt_token_ids) == ids
    model = transformers.SmolVLMForConditionalGeneration.from_pretrained(published, dtype=torch.float32)
    assert logprobs(output) == their_logprobs(model, ids, 512, 512)


@pytest.mark.parametrize(("kernels", "video_size"), list(zip(BACK_ENDS, [None, 10], strict=True)))
def test_frames_go_through_video_size(tiny, kernels, video_size):
    output = ask(
        LLM(tiny[0], dtype="float32", kernels=kernels),
        FRAMES,
        {"video_size": video_size and {"longest_edge": video_size}},
    )
    assert logprobs(output) == their_logprobs(tiny[1], output.prompt_token_ids, video_size or 24, 16)


@pytest.mark.parametrize(("count", "fps"), [(1, None), (25, None), (64, 1), (101, 0.02)])
def test_prompt_ids_of_frames_without_timing(llm, tokenizer, count, fps):
    output = ask(llm, np.zeros((count, 4, 4, 3), np.uint8), {"fps": fps})
    timing = {"total_num_frames": count, "frames_indices": range(count), "fps": fps}
    assert list(output.prompt_token_ids) == their_ids(tokenizer, 4, timing)
    assert not output.warnings


def test_a_videos_own_timing_comes_before_fps(llm, tokenizer):
    output = ask(llm, (FRAMES, TIMING), {"fps": 5})
    assert list(output.prompt_token_ids) == their_ids(tokenizer, 4, TIMING)
    assert list(output.warnings) == ["video 0: fps has no effect: the video has its own timing."]
    with pytest.raises(InputError, match="too large"):
        ask(llm, FRAMES, {"fps": 1e-30})


@pytest.mark.parametrize("role", ["user", "tool"])
def test_typed_placeholders_stay_text(llm, tokenizer, role):
    (output,) = llm.chat(chat(FRAMES, "<video><image>", role), GREEDY, use_tqdm=False)
    assert output.prompt_token_ids.count(49190) == 2 * 4
    assert "\n\n<video><image><end_of_utterance>" in tokenizer.decode(output.prompt_token_ids)


@pytest.mark.parametrize(
    "settings",
    [{"target_modules": "all-linear"}, {"target_modules": ["v_proj"], "modules_to_save": ["connector", "lm_head"]}],
)
def test_adapter_matches_peft(tiny, llm, settings, tmp_path):
    import peft

    torch.manual_seed(0)
    model = peft.get_peft_model(type(tiny[1]).from_pretrained(tiny[0]), peft.LoraConfig(r=4, **settings)).eval()
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(tmp_path)
    output = ask(llm, FRAMES, lora_request=LoRARequest(tmp_path.name, len(settings), str(tmp_path)))
    assert logprobs(ask(llm, FRAMES)) != logprobs(output) == their_logprobs(model, output.prompt_token_ids, 24, 16)


def test_embeddings_give_the_outputs_of_their_video_and_must_fit(tiny, llm):
    def run(video):
        prompt = {"prompt": "User: <video>What happens?", "multi_modal_data": {"video": video}}
        return llm.generate(prompt, GREEDY, use_tqdm=False)[0]

    data = embeddings_of(tiny[0], "video", [Video(FRAMES)], fps=0.1)
    assert (data["video_timestamps"], data["video_durations"]) == ([[0, 10]], [10])
    assert logprobs(run(data)) == pytest.approx(logprobs(run((FRAMES, {"fps": 0.1}))), abs=TOLERANCE)
    for change, complaint in [
        ({"video_embeds": torch.zeros(7, 32)}, "4 rows a frame"),
        ({"video_embeds": torch.zeros(8, 31)}, r"shape \[8, 31\]"),
        ({"video_timestamps": [[0]]}, "1 time.*2 frame"),
        ({"video_timestamps": [0, 1]}, "a list of seconds"),
        ({"video_durations": [-1]}, "negative"),
    ]:
        with pytest.raises(InputError, match=complaint):
            run(data | change)


def test_a_thinned_video_keeps_its_frames_times_and_says_so(tiny):
    videos = modality_of(tiny[0], "video")
    video = Video(np.arange(9, dtype=np.uint8).reshape(-1, 1, 1, 1).repeat(3, axis=3))
    layout = videos.layout(size_of(video), videos.options.updated({"fps": 1}), Budget(max_rows=15))
    shades = [round(127.5 * (piece.values[0, 0, 0].item() + 1)) for piece in videos.preprocess(video, layout)]
    assert shades == list(layout.timestamps) == [0, 4, 8]
    assert layout.warnings == ("9 frames of 1x1 was thinned to 3 frames to fit the limits.",)


def test_no_video_costs_more_than_the_dummy(tiny):
    videos, rng = modality_of(tiny[0], "video"), random.Random(0)
    for _ in range(200):
        limit = Limit(width=rng.randint(1, 5000), height=rng.randint(1, 5000), num_frames=rng.randint(1, 99))
        (dummy,) = videos.dummy(limit, videos.options)
        worst = videos.layout(dummy, videos.options, Budget())
        size = VideoSize(**{key: rng.randint(1, getattr(limit, key)) for key in ("width", "height", "num_frames")})
        budget = Budget(max_rows=worst.num_rows, max_piece_cost=max(worst.piece_costs))
        assert budget.allows(videos.layout(size, videos.options, Budget()))
