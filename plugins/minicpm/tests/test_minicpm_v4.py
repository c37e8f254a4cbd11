"""MiniCPM-V 4.6: transformers' outputs and token counts, both downsample modes, budgets and refusals."""

import json
import math
import random
import shutil

import av
import numpy as np
import PIL.Image
import pytest

from conformance import image, pack, published
from conformance.families import modality_of, prompt_builder
from omnizoo import LLM, CheckpointError, InputError, SamplingParams
from omnizoo.cli import main
from omnizoo.plugin import Budget, ImageSize, Limit, Video, VideoSize
from omnizoo.prompt.inputs import read_prompt

PACK = pack("minicpm-v-4.6")
GREEDY = SamplingParams(temperature=0, max_tokens=3, logprobs=0, ignore_eos=True)
FINE = {"downsample_mode": "4x"}


@pytest.fixture(scope="module")
def llm():
    return PACK.llm(max_num_batched_tokens=512)


def prompt_about(kind, item, **options):
    return {"prompt": f"<|{kind}_pad|>", "multi_modal_data": {kind: item}, "mm_processor_kwargs": options}


def answer(output):
    return output.prompt_token_ids, output.outputs[0].token_ids, output.outputs[0].cumulative_logprob


def spread(rng, low, high):
    """An integer that is as likely to be small as large."""
    return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))


def test_the_pack(llm):
    for case in PACK.cases.values():
        case.check(case.run(llm))


def test_expanded_sizes():
    builder = prompt_builder(PACK.model)
    for entry in PACK.json("expanded-sizes.json"):
        kind, item = "image", PIL.Image.new("1", (entry["width"], entry["height"]))
        if "frames" in entry:
            kind, item = "video", np.zeros((entry["frames"], entry["height"], entry["width"], 3), np.uint8)
        prompt = builder.build(read_prompt(prompt_about(kind, item, **entry["mm_processor_kwargs"]), None))
        layout = prompt.spans[0].item.layout
        assert (layout.num_rows, len(prompt.token_ids)) == (entry["tokens"], entry["expansion_length"]), entry
        unit = 14 * layout.merge_size
        assert [unit * side for side in layout.cut.overview] == entry["overview_size"], entry
        assert [unit * side for side in layout.cut.slice] == (entry["slice_size"] or [0, 0]), entry
        assert list(layout.cut.grid) == (entry["grid_cols_rows"] or [0, 0]), entry


def test_the_modes_share_a_batch_and_no_cache(llm):
    picture = image("square.png")
    prompts = [prompt_about("image", picture, **options) for options in ({}, FINE)]
    alone = []
    for prompt in prompts:
        llm.reset_mm_cache()
        llm.reset_prefix_cache()
        alone += map(answer, llm.generate(prompt, GREEDY))
    assert list(map(answer, llm.generate(prompts, GREEDY))) == alone
    llm.reset_mm_cache()
    llm.reset_prefix_cache()
    together = llm.generate(prompts, GREEDY)
    assert list(map(answer, together)) == alone
    assert [output.items[0].tokens for output in together] == [64, 256]


@pytest.mark.parametrize("kind", ["image", "video"])
def test_embeddings_need_the_mode_that_made_them(llm, kind):
    """One square frame in 4x mode has as many rows as four in 16x mode."""
    item = image("square.png") if kind == "image" else np.asarray(image("square.png"))[None]
    embeddings = llm.encode({kind: item}, FINE)[kind]
    raw, embedded = llm.generate([prompt_about(kind, given, **FINE) for given in (item, embeddings)], GREEDY)
    assert answer(raw) == answer(embedded)
    with pytest.raises(InputError, match="downsample_mode='16x'"):
        llm.generate(prompt_about(kind, embeddings), GREEDY)


def test_the_plan_follows_the_mode(capsys):
    images, limit = modality_of(PACK.model, "image"), json.dumps({"image": {"width": 20, "height": 30}, "video": 0})
    sizes = [ImageSize(width=width, height=height) for width in range(1, 21) for height in range(1, 31)]
    for options in ({}, FINE):
        flags = ["--mm-processor-kwargs", json.dumps(options), "--limit-mm-per-prompt", limit]
        assert main(["inspect", str(PACK.model), "--json", *flags]) == 0
        most = max(images.layout(size, images.options.updated(options), Budget()).num_rows for size in sizes)
        assert json.loads(capsys.readouterr().out)["worst_case"]["image"]["rows"] == most


@pytest.mark.parametrize(("size", "options"), [((96, 64), {}), ((640, 480), {"max_slice_nums": 1}), ((640, 360), {})])
def test_a_file_gives_its_frame_of_each_second(llm, tmp_path, size, options):
    frames = np.random.default_rng(0).integers(0, 256, (3, size[1], size[0], 3), np.uint8)
    with av.open(tmp_path / "clip.mov", "w") as file:
        stream = file.add_stream("png", rate=2, width=size[0], height=size[1], pix_fmt="rgb24")
        for frame in [*map(av.VideoFrame.from_ndarray, frames), None]:
            file.mux(stream.encode(frame))
    prompts = [prompt_about("video", given, **options) for given in (str(tmp_path / "clip.mov"), frames[::2])]
    from_file, from_frames = llm.generate(prompts, GREEDY)
    assert answer(from_file) == answer(from_frames)


def test_no_picture_costs_more_than_the_dummies():
    images, rng = modality_of(PACK.model, "image"), random.Random(0)
    for _ in range(30):
        limit = Limit(**{side: spread(rng, 30, 6000) for side in ("width", "height") if rng.random() < 0.9})
        options = images.options.updated({"max_slice_nums": rng.randint(1, 20)}, rng.choice([{}, FINE]))
        width, height = limit.width or 10**6, limit.height or 10**6
        dummies = images.dummy(limit, options)
        assert all(size.width <= width and size.height <= height for size in dummies)
        worst = [images.layout(size, options, Budget()) for size in dummies]
        for _ in range(150):
            across, down = (rng.choice([side, rng.randint(1, side), spread(rng, 1, side)]) for side in (width, height))
            layout = images.layout(ImageSize(width=across, height=down), options, Budget())
            assert layout.num_rows <= max(dummy.num_rows for dummy in worst), (limit, options, layout)
            assert max(layout.piece_costs) <= max(worst[-1].piece_costs), (limit, options, layout)


def test_budgets_are_met_with_a_warning():
    videos, rng = modality_of(PACK.model, "video"), random.Random(1)
    for _ in range(25):
        width, height, count = spread(rng, 1, 1200), spread(rng, 300, 1200), rng.randint(1, 3)
        size, options = VideoSize(width=width, height=height, num_frames=count), rng.choice([{}, FINE])
        options = videos.options.updated(options)
        budget = Budget(max_rows=spread(rng, 1, 900), max_piece_cost=rng.choice([None, spread(rng, 16, 1500)]))
        layout = videos.layout(size, options, budget)
        assert budget.allows(layout)
        assert bool(layout.warnings) != budget.allows(videos.layout(size, options, Budget()))
        pieces = videos.preprocess(Video(np.zeros((count, height, width, 3), np.uint8)), layout)
        assert tuple(piece.values[0].numel() // 14**2 for piece in pieces) == layout.piece_costs


def test_a_video_loses_slices_before_frames():
    videos, size = modality_of(PACK.model, "video"), VideoSize(width=1280, height=720, num_frames=10)
    layouts = [videos.layout(size, videos.options, Budget(max_rows=rows)) for rows in (2000, 660, 330)]
    assert [(layout.num_frames, layout.cut.grid) for layout in layouts] == [(10, (2, 1)), (10, (0, 0)), (5, (0, 0))]


@pytest.mark.parametrize(
    ("overrides", "named"),
    [
        ({"model_type": "minicpmv4_7"}, "minicpmv4_7"),
        ({"merger_times": 2}, "merger_times"),
        ({"merge_kernel_size": [1, 2]}, "merge_kernel_size"),
        ({"insert_layer_id": -1}, "insert_layer_id"),
        ({"vision_config": {"window_kernel_size": [3, 3]}}, "window_kernel_size"),
        ({"text_config": {"model_type": "qwen3_5_moe_text"}}, "qwen3_5_moe_text"),
    ],
)
def test_an_untested_config_is_refused_by_name(overrides, named):
    with pytest.raises(CheckpointError, match=named):
        LLM(PACK.model, hf_overrides=overrides)


@pytest.mark.parametrize("change", [{"stack_frames": 2}, {"slice_mode": False}], ids=str)
def test_untested_processing_is_refused_by_name(tmp_path, change):
    path = PACK.copy(tmp_path) / "preprocessor_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(CheckpointError, match=next(iter(change))):
        LLM(tmp_path)


def test_the_resaved_settings_and_the_published_template_give_the_same_output(tmp_path):
    (PACK.copy(tmp_path) / "preprocessor_config.json").unlink()
    for name in ("processor_config.json", "chat_template.jinja"):
        shutil.copyfile(published("minicpm-v-4.6") / name, tmp_path / name)
    case = PACK.cases["multi-turn-chat"]
    case.check(case.run(PACK.llm(tmp_path)))


def test_thoughts_come_apart_only_if_asked_for(llm):
    chat = [{"role": "user", "content": "Why?"}]
    (plain,), (thinking,) = (llm.chat(chat, GREEDY, chat_template_kwargs=k) for k in ({}, {"enable_thinking": True}))
    assert plain.outputs[0].text and not plain.outputs[0].reasoning
    assert thinking.outputs[0].reasoning and not thinking.outputs[0].text
