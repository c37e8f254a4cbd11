"""Starting and stopping on a pretended GPU, and the way of pictures to its encoder."""

import gc
import io
import weakref

import PIL.Image
import pytest
import torch

from engine.support import QWEN, about, assert_same, greedy, picture
from gpu.pretend import DEVICE, PretendedGpu, _Kernels
from omnizoo import LLM, InputError
from omnizoo.engine import graphs
from omnizoo.model.decoder import Decoder
from omnizoo.startup import profile_run

TEXT = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64, "language_model_only": True}


@pytest.fixture
def gpu(monkeypatch):
    with PretendedGpu().installed(monkeypatch) as gpu:
        yield gpu


@pytest.fixture
def held(gpu, monkeypatch):
    """The matrices and caches on the device, and how many of them were there whenever PyTorch's cache was emptied."""
    tensors, emptied = weakref.WeakValueDictionary(), []

    def noting(method):
        def call(*arguments):
            result = method(*arguments)
            leaves = [result.data] if hasattr(result, "num_inputs") else torch.utils._pytree.tree_leaves(result)
            tensors.update({id(leaf): leaf for leaf in leaves if isinstance(leaf, torch.Tensor)})
            return result

        return call

    monkeypatch.setattr(_Kernels, "pack", noting(_Kernels.pack))
    monkeypatch.setattr(Decoder, "allocate_cache", noting(Decoder.allocate_cache))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 1)
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: emptied.append(len(tensors)))
    gc.freeze()  # so that collecting is quick
    yield tensors, emptied
    gc.unfreeze()


def start(**options):
    return LLM(str(QWEN.model), dtype="float32", **options)


@pytest.mark.parametrize("ending", ["shutdown", "del", "cycle"])
def test_the_card_is_emptied_before_the_plan_and_at_the_end(held, ending):
    tensors, emptied = held
    llm = start(**TEXT)
    assert emptied[0] == 0 and tensors
    llm.generate("Hello", greedy(2))
    emptied.clear()
    if ending == "shutdown":
        llm.shutdown()
    else:
        llm.itself = llm if ending == "cycle" else None
        del llm
    if ending == "cycle":
        start(**TEXT)
    assert 0 in emptied


@pytest.mark.parametrize(
    ("owner", "name", "calls", "said"),
    [
        (_Kernels, "pack", 3, "as the weights load"),
        (_Kernels, "linear", 3, "on the largest inputs"),
        (Decoder, "allocate_cache", 2, "for the KV cache"),
        (graphs.Graphs, "_capture", 1, "and CUDA graphs"),
    ],
)
@pytest.mark.parametrize("from_the_driver", [False, True])
def test_running_out_at_the_start_is_explained_and_frees_all(
    held, monkeypatch, owner, name, calls, said, from_the_driver
):
    (tensors, emptied), usual, left = held, getattr(owner, name), iter(range(calls))

    def fail_later(*arguments):
        if next(left, None) is None:
            raise RuntimeError("CUDA error: out of memory") if from_the_driver else torch.OutOfMemoryError
        return usual(*arguments)

    monkeypatch.setattr(owner, name, fail_later)
    with pytest.raises(InputError, match=f"runs out of memory .*{said}") as raised:
        start(**TEXT)
    assert raised.value and not tensors and emptied[-1] == 0


def test_a_card_that_others_use_keeps_headroom(gpu, monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (1 << 30, 80 << 30))
    assert start(**TEXT).memory_plan.total_bytes == (1024 - 384) << 20


@pytest.mark.parametrize("fails", [False, True])
def test_larger_steps_yield_to_what_they_are_measured_to_take(gpu, monkeypatch, fails):
    def decode(config, model, count):
        gpu.peak_bytes = gpu.memory if config.args.max_num_batched_tokens > 512 else 0
        if fails and gpu.peak_bytes:
            raise torch.OutOfMemoryError

    gpu.memory, options = 80 << 30, {"memory": "1GiB", "language_model_only": True, "enforce_eager": True}
    monkeypatch.setattr(profile_run, "_decode_dummy", lambda *_: None)
    assert start(**options).memory_plan.max_num_seqs == 1024
    monkeypatch.setattr(profile_run, "_decode_dummy", decode)
    llm = start(**options)
    assert (llm.memory_plan.max_num_seqs, llm.memory_plan.max_num_batched_tokens) == (64, 512)
    assert len(llm.generate("Hello", greedy(2))[0].outputs[0].token_ids) == 2


def test_a_context_that_was_not_given_yields_last(gpu):
    options = TEXT | {"max_model_len": None, "memory": "8MiB"}
    before = start(**options).memory_plan
    gpu.peak_bytes = before.decoder_bytes + before.runtime_bytes + before.kv_cache_bytes // 2
    llm = start(**options)
    assert 256 <= llm.memory_plan.max_model_len == llm.memory_plan.kv_cache_tokens < before.max_model_len
    with pytest.raises(InputError, match=f"max_model_len={llm.memory_plan.max_model_len}"):
        llm.generate({"prompt_token_ids": [5] * llm.memory_plan.max_model_len})
    with pytest.raises(InputError, match="more than the plan has room for"):
        start(**options | {"max_model_len": before.max_model_len})


def test_pictures_that_threads_hash_and_stage_get_the_answers_of_the_cpu(gpu, monkeypatch):
    """The pretence itself requires that pieces are pinned, and that no encoder waits."""
    monkeypatch.setattr("omnizoo.frontend.profile_run", lambda config, model: config.plan)
    picture(0, 56, 56).save(shared := io.BytesIO(), "PNG")

    def answers(**options):
        broken = PIL.Image.open(io.BytesIO(shared.getvalue()[:999]))
        images = [
            broken,
            *(PIL.Image.open(shared) for _ in range(3)),
            *(picture(n, 56, 28 << n % 2) for n in range(20)),
        ]
        llm = start(max_model_len=128, enforce_eager=True, limit_mm_per_prompt={"video": 0}, **options)
        return llm.generate([about(image, text="?") for image in images], greedy(2), on_error="return")

    (refused, *got), (_, *wanted) = answers(device=str(DEVICE)), answers(device="cpu")
    assert "cannot be decoded" in str(refused.error)
    for output, expected in zip(got, wanted, strict=True):
        assert (output.error, expected.error) == (None, None)
        assert_same(output, expected)
