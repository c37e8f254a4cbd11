"""Values that scripts written for vLLM pass to mean "the default"."""

from omnizoo import EngineArgs


def test_none_asks_for_the_default_capacity():
    given = EngineArgs("model", max_num_seqs=None, max_num_batched_tokens=None, enable_prefix_caching=None)
    assert given == EngineArgs("model")
