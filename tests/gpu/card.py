"""Engines that plan with the whole card, so nothing may run beside them. Nothing here frees memory for an engine."""

import pytest
import torch

from gpu.published import run_the_largest_inputs, start


@pytest.mark.skipif("not torch.cuda.is_available()", reason="there is no card")
def test_one_engine_follows_another_with_default_options(tmp_path):
    total = torch.cuda.mem_get_info()[1]
    taken = torch.empty(total // 4, dtype=torch.uint8, device="cuda")
    free = torch.cuda.mem_get_info()[0]
    with start("qwen2-vl", tmp_path / "first") as llm:
        assert 0.8 * free < llm.memory_plan.total_bytes < 0.99 * free, "a card that is partly in use needs headroom too"
        run_the_largest_inputs(llm, ["image", "video"])
    del taken
    llm = start("qwen3.5", tmp_path / "second")
    assert llm.memory_plan.total_bytes > 0.85 * total
    run_the_largest_inputs(llm)
    del llm  # without a shutdown
    with start("qwen2-vl", tmp_path / "third") as llm:
        assert llm.memory_plan.total_bytes > 0.85 * total
