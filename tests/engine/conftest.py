import pytest

from omnizoo.model.decoder import Decoder

from .support import QWEN, assert_holds_nothing, metrics


@pytest.fixture(scope="session")
def shared_llm():
    return QWEN.llm()


@pytest.fixture
def llm(shared_llm):
    """An engine with empty caches, which must hold nothing afterwards."""
    shared_llm.reset_prefix_cache()
    shared_llm.reset_mm_cache()
    yield shared_llm
    assert_holds_nothing(metrics(shared_llm))


@pytest.fixture(scope="session")
def plain():
    """The oracle for the engine's machinery: one sequence at a time, in one chunk, with no caches."""
    return QWEN.llm(max_num_seqs=1, max_num_batched_tokens=4096, enable_prefix_caching=False, mm_processor_cache_gb=0)


@pytest.fixture
def steps(monkeypatch):
    """The tokens of each step."""
    run, counts = Decoder.__call__, []

    def step(self, batch, cache):
        counts.append(len(batch.arrays["token_ids"]))
        return run(self, batch, cache)

    monkeypatch.setattr(Decoder, "__call__", step)
    return counts
