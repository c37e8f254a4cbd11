"""Sounds that pulse as speech does, and a Whisper that says what a test wants."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from engine.tiny_whisper import IDS, RATE
from omnizoo.sampling.sampler import Sampler

END, START, EARLIER = IDS["<|endoftext|>"], IDS["<|startoftranscript|>"], IDS["<|startofprev|>"]
FIRST_TIME = IDS["<|notimestamps|>"] + 1


def pulses(seconds, seed=0, rate=RATE):
    times = np.arange(round(seconds * rate)) / rate
    loudness = 0.01 + 0.2 * np.sin(2 * np.pi * times).clip(0) ** 4
    return (loudness * np.random.default_rng(seed).standard_normal(len(times))).astype(np.float32)


@contextmanager
def saying(llm, *answers, language="de", no_speech=0.0):
    """One answer for each attempt: text and times in seconds, which start with "?" if the model is unsure of them.

    Gives a list that gains each attempt's prompt and temperature.
    """
    sample, tokenizer, attempts, scripts = Sampler.start, llm._front.builder.tokenizer, [], {}

    def tokens_of(part):
        return tokenizer.encode(part) if isinstance(part, str) else [FIRST_TIME + round(50 * part)]

    def leaning(self, rows, logits, at):
        for row, own in zip(rows, (logits[place] for place in at), strict=True):
            own[:] = -30
            if row.context[-1] == START and row.completion.rule is None:
                own[IDS[f"<|{language}|>"]], own[IDS["<|nospeech|>"]] = np.log([1 - no_speech, no_speech + 1e-9])
                continue
            if row.completion not in scripts:
                scripts[row.completion] = answers[len(attempts)]
                attempts.append((list(row.context), row.completion.params.temperature))
            parts = scripts[row.completion]
            if is_unsure := parts[0] == "?":
                own[:200] = -0.5
            wanted = [*(token for part in parts[is_unsure:] for token in tokens_of(part)), END]
            token = wanted[min(len(row.completion.token_ids), len(wanted) - 1)]
            own[token] = 30 if token >= END else 0
        return sample(self, rows, logits, at)

    with mock.patch.object(Sampler, "start", leaning):
        yield attempts
