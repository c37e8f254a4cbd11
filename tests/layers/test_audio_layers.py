"""The spectrogram and the audio tower, against transformers' Whisper."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch
from transformers import WhisperConfig, WhisperFeatureExtractor
from transformers.models.whisper.modeling_whisper import WhisperEncoder

from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.layers import AudioTower, AudioTowerSpec, LogMel, Weights, separate_windows


class StateDict:
    def __init__(self, module):
        self.kernels = ReferenceKernels()
        self.tensors = module.state_dict()

    def tensor(self, name, shape):
        return self.tensors[name].view(shape)

    def matrix(self, spec):
        return self.kernels.pack(torch.cat([self.tensor(name, shape).flatten(1) for name, shape in spec.shapes]))

    def update(self, module, outputs, inputs):
        return None


@pytest.mark.parametrize("num_bins", [80, 128])
@pytest.mark.parametrize("loudness", [0, 1e-4, 1])
@pytest.mark.parametrize("length", [1, 160, 161, 16041, 479799, 480000])
def test_spectrogram_is_whispers(length, loudness, num_bins):
    samples = (np.random.default_rng(length).uniform(-1, 1, length) * loudness).astype(np.float32)
    whisper = WhisperFeatureExtractor(num_bins)(
        samples, sampling_rate=16000, return_tensors="pt", return_attention_mask=True
    )
    expected, log_mel = whisper.input_features[0], LogMel(num_bins=num_bins)
    torch.testing.assert_close(log_mel(samples, 3000), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(log_mel(samples), expected[:, : whisper.attention_mask.sum()], atol=1e-4, rtol=0)


def test_librosa_is_not_imported_until_a_sound_is_heard():
    code = (
        "import sys; from omnizoo import LLM, layers; layers.LogMel(num_bins=80); assert 'librosa' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_sound_longer_than_the_span_is_not_cut():
    with pytest.raises(ValueError, match="480001 samples"):
        LogMel(num_bins=80)(np.zeros(480001, np.float32))


@torch.no_grad()
def test_tower_is_whispers_for_each_sound_of_a_batch():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "encoder_attention_heads": 2, "encoder_ffn_dim": 48, "encoder_layers": 2}
    config = WhisperConfig(**sizes, num_mel_bins=10, max_source_positions=9, init_std=0.2)
    whisper = WhisperEncoder(config).eval()
    tower = AudioTower(Weights(StateDict(whisper)), AudioTowerSpec.from_config(config.to_dict()))
    sounds = torch.randn(2, 10, 18)
    actual = tower.norm(tower(torch.cat([tower.stem(sound) for sound in sounds]), separate_windows([9, 9])))
    torch.testing.assert_close(actual, whisper(sounds).last_hidden_state.flatten(0, 1))

    short, table = sounds[0, :, :7], whisper.embed_positions.weight
    torch.testing.assert_close(tower.stem(short, first_position=5) - table[5:], tower.stem(short) - table[:4])


READ_ONLY = """
import errno, tempfile
from omnizoo.layers import LogMel

def only_in_temp(*arguments, dir=None, make=tempfile.TemporaryFile, **options):
    if not str(dir).startswith(tempfile.gettempdir() + "/"):
        raise OSError(errno.EROFS, "Read-only file system")
    return make(*arguments, dir=dir, **options)

tempfile.TemporaryFile = only_in_temp
assert LogMel(num_bins=80).filters.shape == (80, 201)
"""


def test_the_mel_filters_need_no_writable_installation(tmp_path):
    subprocess.run([sys.executable, "-c", READ_ONLY], check=True, env={**os.environ, "TMPDIR": str(tmp_path)})
