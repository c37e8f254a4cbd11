"""Recurrent states and experts, on a pretended GPU."""

from checkpoint.quantisers import gptq
from conformance import pack
from engine.support import assert_same, greedy
from gpu.pretend import PretendedGpu
from gpu.quantised import check_against_twin

SMALL = {"max_model_len": 256, "max_num_seqs": 6, "limit_mm_per_prompt": {"image": 0, "video": 0}}


def test_after_the_profile_run_padded_graphs_give_the_tokens_of_the_cpu(monkeypatch):
    prompts = [{"prompt_token_ids": list(range(n, 2 * n + 5))} for n in range(5)]
    params = [greedy(2 + n) for n in range(5)]
    wanted = pack("qwen3.5-moe").llm(device="cpu", **SMALL).generate(prompts, params, use_tqdm=False)
    with PretendedGpu().installed(monkeypatch) as gpu:
        llm = pack("qwen3.5-moe").llm(max_num_batched_tokens=48, **SMALL)
        gpu.traffic.clear()
        for got, expected in zip(llm.generate(prompts, params, use_tqdm=False), wanted, strict=True):
            assert_same(got, expected)
    assert gpu.traffic == {"uploads": 2 * 6, "waits": 6}
    assert gpu.replayed == [(64, 16), 8, 4, 4, 2, 1]


def test_a_quantised_checkpoint_decodes_in_graphs(tmp_path, monkeypatch):
    with PretendedGpu().installed(monkeypatch) as gpu:
        check_against_twin("qwen3.5-moe", tmp_path, gptq(desc_act=True, sym=False))
    assert gpu.replayed == [(32, 16), 4, 2, 1]
