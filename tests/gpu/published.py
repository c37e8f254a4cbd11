"""Every pack at its published widths and settings, with two layers of dummy weights, in a share of the card."""

import math

import numpy as np
import PIL.Image
import pytest
import torch
from benchmarks.published_sizes import SIZES, two_layers, write_published_size

from conformance import pack
from engine.support import assert_holds_nothing, metrics
from families.conftest import TINY_PACKS
from families.support import cheapest_with_each_kind
from gpu.bfloat16 import errors, scores
from gpu.support import engine
from omnizoo import LLM, SamplingParams
from omnizoo.plugin import AudioSize, ImageSize, Video

SHARE_BYTES = 15 << 30
"""check.py counts on this."""


@pytest.fixture(autouse=True)
def small_card():
    """PyTorch runs out of memory here as it would on a card of this size."""
    if torch.cuda.is_available():
        torch.cuda.set_per_process_memory_fraction(min(1.0, SHARE_BYTES / torch.cuda.mem_get_info()[1]))


def start(name, folder, **options):
    """A rehearsal keeps the pack's tiny widths, and declares small media."""
    if torch.cuda.is_available():
        model = write_published_size(name, folder, two_layers(name))
    else:
        small = {kind: {"count": 1, "width": 112, "height": 112} for kind in ("image", "video")}
        limits = {kind: small[kind] for kind in small.keys() & cheapest_with_each_kind(pack(name))}
        model, options = pack(name).model, {"max_model_len": 2048, "max_num_seqs": 4, "limit_mm_per_prompt": limits}
    llm = LLM(str(model), load_format="dummy", **options)
    print(llm.memory_plan)
    return llm


def num_ooms():
    return torch.cuda.memory_stats().get("num_ooms", 0)


def blank(size, modality):
    if isinstance(size, ImageSize):
        return PIL.Image.new("RGB", (size.width, size.height), "teal")
    if isinstance(size, AudioSize):
        return np.zeros(size.num_samples, np.float32), modality.sample_rate
    return Video(np.zeros((size.num_frames, size.height, size.width, 3), np.uint8), size.timestamps, size.duration)


def run_the_largest_inputs(llm, kinds=("image", "audio")):
    """The items that the plan was made for, and then a full batch with the dearest sampling."""
    config, params, outputs = llm._front.config, llm.get_default_sampling_params(), []
    ooms = num_ooms()
    params.max_tokens, params.ignore_eos, params.logprobs = 3, True, 0
    for modality in (modality for modality in config.family.modalities if modality.kind in kinds):
        worst = config.worst_cases[modality.kind]
        dearest, _ = max(worst.layouts.items(), key=lambda pair: (max(pair[1].piece_costs), pair[1].num_rows))
        content = [{"type": modality.kind, modality.kind: blank(worst.sizes[dearest], modality)}, "What is this?"]
        outputs += llm.chat([{"role": "user", "content": content}], params, use_tqdm=False)
    count = config.args.max_num_seqs
    length = config.args.max_num_batched_tokens // count + 1
    prompts = [{"prompt_token_ids": [20 + (n + index) % 400 for index in range(length)]} for n in range(count)]
    dear = SamplingParams(top_p=0.9, repetition_penalty=1.1, max_tokens=4, ignore_eos=True, logprobs=1)
    outputs += llm.generate(prompts, dear, use_tqdm=False)
    assert len(outputs) > count and all(math.isfinite(output.outputs[0].cumulative_logprob) for output in outputs)
    assert_holds_nothing(metrics(llm))
    assert num_ooms() == ooms, "the engine ran out of memory, and survived by running requests one by one"


@pytest.mark.parametrize("name", TINY_PACKS)
def test_the_profile_run_leaves_room_for_the_largest_inputs(name, tmp_path):
    with start(name, tmp_path, memory=0.9 * SHARE_BYTES) as llm:
        run_the_largest_inputs(llm)


@pytest.mark.skipif("not torch.cuda.is_available()", reason="a CPU keeps activations in float32")
@pytest.mark.parametrize("name", ["qwen2-vl", "qwen3.5"])
def test_the_benchmarked_widths_err_at_most_twice_as_much_as_plain_pytorch(name, tmp_path):
    """The tiny packs do not reach the tiles that these widths take."""
    vocabulary = {key: 2048 for key in SIZES[name] if key.endswith("vocab_size")}
    model = write_published_size(name, tmp_path, two_layers(name) | vocabulary)
    picture = PIL.Image.fromarray(np.random.default_rng(0).integers(0, 256, (224, 280, 3), dtype=np.uint8))
    prompts = [{"prompt_token_ids": [20 + index * index % 400 for index in range(length)]} for length in (9, 300)]
    prompts.append({"prompt": "<|vision_start|><|image_pad|><|vision_end|>?", "multi_modal_data": {"image": picture}})
    options = {"load_format": "dummy", "memory": "8GiB", "max_model_len": 512, "max_num_batched_tokens": 512}

    def run(**own):
        with engine(model, max_logprobs=-1, **options, **own) as llm:
            return scores(llm, prompts)

    wanted = run(kernels="reference")
    ours, plain = errors(run(dtype="bfloat16"), wanted), errors(run(dtype="bfloat16", kernels="reference"), wanted)
    print(ours, plain)
    assert (ours <= 2 * plain).all()
