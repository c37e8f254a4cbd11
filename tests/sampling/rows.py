"""Driving a sampler without an engine."""

from omnizoo import SamplingParams
from omnizoo.sampling.completion import Completion
from omnizoo.sampling.sampler import Row


def new_row(prompt, seed=0, **options):
    params = SamplingParams(detokenize=False, max_tokens=None, **options)
    completion = Completion(0, params, None, set(), {}, [], 1 << 30)
    completion.seed(seed)
    return Row(params.logprobs, completion=completion, context=list(prompt))


def commit(row, token):
    row.context.append(token)
    row.completion.append(token, None)
