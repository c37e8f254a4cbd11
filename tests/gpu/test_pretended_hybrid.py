"""Recurrent states and experts, on a pretended GPU."""

from conformance import pack
from engine.support import assert_same, greedy
from gpu.pretend import PretendedGpu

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
    assert gpu.traffic == {"uploads": 6, "waits": 6}
    assert gpu.replayed == [6, 4, 4, 2, 1]
