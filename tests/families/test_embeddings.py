"""In every family and modality, precomputed embeddings stand in for the raw item."""

import pytest
import torch

from omnizoo import InputError

from .support import cheapest_with_each_kind


def narrowed(data):
    """The same embeddings, one column short."""
    if isinstance(data, dict):
        return {key: narrowed(value) for key, value in data.items()}
    if isinstance(data, list):
        return [narrowed(entry) for entry in data]
    return data[..., 1:] if isinstance(data, torch.Tensor) and data.is_floating_point() and data.ndim > 1 else data


def test_embeddings_give_the_authors_output_and_wrong_widths_are_refused(family, llm):
    for case in cheapest_with_each_kind(family).values():
        embeddings = llm.encode(case.prompt["multi_modal_data"], case.options)
        case.check(llm.generate(case.prompt | {"multi_modal_data": embeddings}, case.sampling)[0])
        with pytest.raises(InputError, match="shape"):
            llm.generate(case.prompt | {"multi_modal_data": narrowed(embeddings)}, case.sampling)
