import pytest
import torch

from omnizoo.kernels import Window

from .helpers import FORMATS, Sequences, assert_close, strided

HEAD_SIZES = [1, 20, 28, 32, 40, 64, 72, 80, 96, 112, 128, 300]


def random_inputs(num_queries, num_keys, num_heads, num_kv_heads, head_size):
    keys, values = strided(num_keys, num_kv_heads, head_size), strided(num_keys, num_kv_heads, head_size)
    return strided(num_queries, num_heads, head_size), keys, values


@pytest.mark.parametrize("head_size", HEAD_SIZES)
def test_windows_match_reference(kernels, reference, head_size):
    inputs = random_inputs(260, 300, 2, 2, head_size)
    windows = [Window(14, 79, 3, 132), Window(0, 1, 0, 300), Window(1, 14, 7, 8), Window(79, 260, 20, 281)]
    assert_close(kernels.attention(*inputs, windows), reference.attention(*inputs, windows))


@pytest.mark.parametrize("size", [1, 15, 64, 128])
def test_many_small_windows(kernels, reference, size):
    inputs = random_inputs(9 * size, 9 * size, 4, 2, 40)
    windows = [Window(start, start + size, start, start + size) for start in range(0, 9 * size, size)]
    assert_close(kernels.attention(*inputs, windows), reference.attention(*inputs, windows))


def test_empty_windows(kernels):
    assert kernels.attention(*random_inputs(0, 0, 2, 2, 8), []).shape == (0, 16)
    windows = [Window(0, 0, 0, 4), Window(0, 3, 2, 2)]
    assert torch.equal(kernels.attention(*random_inputs(3, 4, 2, 2, 8), windows), torch.zeros(3, 16))


def test_large_scores_and_heads_first_inputs(kernels, reference):
    queries, keys, values = torch.randn(3, 2, 400, 32).transpose(1, 2)
    inputs = (queries * 100, keys, values, [Window(0, 400, 0, 400)])
    assert_close(kernels.attention(*inputs), reference.attention(*inputs), 1e-3)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("heads", [(9, 3, 64), (14, 1, 28), *((2, 2, size) for size in HEAD_SIZES)], ids=str)
def test_paged_attention_matches_reference(kernels, reference, heads, dtype):
    sequences = Sequences(3, 300)
    cache, expected_cache = (sequences.new_cache(kernels, 1, *heads[1:], dtype)[0] for _ in range(2))
    for counts in [(1, 127, 16), (1, 1, 1), (40, 1, 250), (0, 0, 1), (0, 0, 0), (1, 3, 1)]:
        inputs = (*random_inputs(sum(counts), sum(counts), *heads), sequences.feed(counts))
        assert_close(kernels.paged_attention(*inputs, cache), reference.paged_attention(*inputs, expected_cache))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_the_cache_rounds_as_pytorch_does(kernels, dtype):
    stored = torch.arange(-(2**15), 2**15, 37, dtype=torch.int16).view(dtype)
    ties = stored.float() / 2 + torch.nextafter(stored, 2 * stored).float() / 2
    values = torch.cat([ties, ties * 1.0001, torch.tensor([65519, 65520, 1e30, 1e-30, torch.inf])]).view(1, -1, 1)
    sequences, zeros = Sequences(1, 1), torch.zeros_like(values)
    cache = sequences.new_cache(kernels, 1, values.shape[1], 1, dtype)[0]
    attended = kernels.paged_attention(zeros, zeros, values, sequences.feed([1]), cache)
    torch.testing.assert_close(attended, values.to(dtype).float().flatten(1), atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FORMATS)
@pytest.mark.parametrize("heads", [(6, 2, 40), (7, 1, 136), (2, 2, 300)], ids=str)
def test_paged_attention_depends_on_neither_chunks_nor_threads(kernels, set_num_threads, heads, dtype):
    inputs = random_inputs(270, 270, *heads)

    def attend(num_threads, chunk_size):
        set_num_threads(num_threads)
        sequences = Sequences(1, 270)
        cache = sequences.new_cache(kernels, 1, *heads[1:], dtype)[0]
        chunks = zip(*(x.split(chunk_size) for x in inputs), strict=True)
        return torch.cat([kernels.paged_attention(*chunk, sequences.feed([len(chunk[0])]), cache) for chunk in chunks])

    whole = attend(1, 270)
    for num_threads, chunk_size in [(2, 1), (1, 2), (3, 37), (2, 270)]:
        assert torch.equal(attend(num_threads, chunk_size), whole)
