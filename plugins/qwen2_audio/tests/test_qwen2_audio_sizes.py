"""Token counts, budgets, worst cases and the published sizes."""

import json
import math
import random
from pathlib import Path

import numpy as np
import pytest

from conformance import pack
from conformance.families import modality_of
from omnizoo import InputError
from omnizoo.checkpoint import Checkpoint, open_files
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.plugin import AudioSize, Budget, Limit
from omnizoo.plugin.discovery import Plugins

PACK = pack("qwen2-audio")
PUBLISHED = Path(__file__).parents[4] / "shared/conformance/qwen2-audio/published"


@pytest.fixture(scope="module")
def llm():
    return PACK.llm()


@pytest.fixture(scope="module")
def sounds():
    return modality_of(PACK.model, "audio")


@pytest.mark.parametrize("entry", PACK.json("expanded-sizes.json"), ids=lambda entry: str(entry["samples"]))
def test_expanded_size(llm, entry):
    sound = (np.zeros(entry["samples"], np.float32), 16000)
    prompt = {"prompt": "<|audio_bos|><|AUDIO|><|audio_eos|>", "multi_modal_data": {"audio": sound}}
    if entry["tokens"]:
        assert llm.count_tokens(prompt) == entry["tokens"] + 2
    else:
        with pytest.raises(InputError, match="at least 321 samples"):
            llm.count_tokens(prompt)


@pytest.mark.parametrize(("length", "warned"), [(480000, False), (480001, True)])
def test_only_a_cut_is_warned_of(sounds, length, warned):
    assert bool(sounds.layout(AudioSize(num_samples=length), sounds.options, Budget()).warnings) == warned


def test_a_sound_is_not_cut_to_meet_a_budget(sounds):
    assert sounds.layout(AudioSize(num_samples=16000), sounds.options, Budget(max_rows=10)).num_rows == 25


def test_no_sound_within_a_limit_costs_more_than_the_dummy(sounds):
    rng = random.Random(0)
    for length in [None, *(rng.randint(321, 600000) for _ in range(100))]:
        (dummy,) = sounds.dummy(Limit(length=length), sounds.options)
        longest = length or 10**7
        assert dummy.num_samples <= longest
        worst = sounds.layout(dummy, sounds.options, Budget())
        for samples in (longest, rng.randint(321, longest)):
            layout = sounds.layout(AudioSize(num_samples=samples), sounds.options, Budget())
            assert layout.num_rows <= worst.num_rows
            assert layout.piece_costs <= worst.piece_costs


@pytest.mark.skipif(not PUBLISHED.exists(), reason="needs the published config files")
def test_the_published_config_asks_for_the_published_tensors():
    checkpoint = Checkpoint(open_files(str(PUBLISHED), "config.json"), needs_weights=False)
    shapes = Blueprint(Plugins().family(checkpoint), checkpoint, dummy=True).shapes
    assert shapes.keys() == json.loads((PUBLISHED / "model.safetensors.index.json").read_text())["weight_map"].keys()
    assert sum(map(math.prod, shapes.values())) == 8_397_094_912
