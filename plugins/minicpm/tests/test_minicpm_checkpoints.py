"""Published configs, their earlier revisions, and settings that the packs' cases leave alone."""

import json
import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.nn.functional import gelu, linear, pad

from conformance import media, pack
from omnizoo.checkpoint import Checkpoint, open_files
from omnizoo.kernels.reference import ReferenceKernels
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.model import Model
from omnizoo.plugin import Audio, AudioSize, Budget, CheckpointError
from omnizoo.plugin.discovery import Plugins

PUBLISHED = Path(__file__).parents[3] / "../shared/conformance"


def blueprint(folder, *, dummy=False, **changes):
    files = open_files(str(folder), "config.json")
    config = {key: value for key, value in (files.json("config.json") | changes).items() if value is not None}
    checkpoint = Checkpoint(files, config=config, needs_weights=not dummy)
    return Blueprint(Plugins().family(checkpoint), checkpoint, dummy=dummy)


def published(version):
    folder = PUBLISHED / f"minicpm-v-{version}/published"
    if not folder.exists():
        pytest.skip("The published configs are not here.")
    return folder


@pytest.mark.parametrize(("version", "bytes_each"), [("2.0", 2), ("2.5", 4)])
def test_a_published_config_builds_the_tensors_of_its_index(version, bytes_each):
    shapes = blueprint(published(version), dummy=True).shapes
    index = json.loads((published(version) / "model.safetensors.index.json").read_text())
    assert shapes.keys() == index["weight_map"].keys()
    assert sum(map(math.prod, shapes.values())) * bytes_each == index["metadata"]["total_size"]


def test_the_published_config_without_an_index_builds():
    shapes = blueprint(published("2.6"), dummy=True).shapes
    assert round(sum(map(math.prod, shapes.values())) / 1e9, 1) == 8.1
    assert shapes["vpm.encoder.layers.26.mlp.fc1.weight"] == (4304, 1152)


def test_an_early_revision_has_no_version_and_no_preprocessor_file(tmp_path):
    (pack("minicpm-v-2.5").copy(tmp_path) / "preprocessor_config.json").unlink()
    family = blueprint(tmp_path, version=None, slice_config={"max_slice_nums": 4}).family
    assert family.name == "MiniCPM-V 2.5"
    assert family.modalities[0].options.max_slice_nums == 4


@pytest.mark.parametrize(
    ("name", "change", "complaint"),
    [
        ("minicpm-v-2.6", {"version": 4.0}, "Version 4.0"),
        ("minicpm-o-2.6", {"version": 4.5}, "Version 4.5"),
        ("minicpm-v-2.6", {"slice_mode": False}, "slice_mode"),
    ],
)
def test_other_models_are_refused(name, change, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        blueprint(pack(name).model, **change)


@pytest.mark.parametrize(("switch", "kinds"), [("init_audio", {"image", "video"}), ("init_vision", {"audio"})])
def test_a_part_may_be_switched_off(switch, kinds):
    assert blueprint(pack("minicpm-o-2.6").model, **{switch: False}).encoders.keys() == kinds


def test_a_checkpoints_own_sampling_wins(tmp_path):
    assert blueprint(pack("minicpm-v-2.6").model).family.sampling["top_k"] == 100
    (pack("minicpm-v-2.6").copy(tmp_path) / "generation_config.json").write_text('{"do_sample": false}')
    assert not blueprint(tmp_path).family.sampling


def padded_window_by_transformers(omni, spectrogram, chunk):
    """The rows of a window that is padded to 30 s, under the authors' dense mask."""
    transformers = pytest.importorskip("transformers")
    tensors = {name: t.float() for file in omni.model.glob("*.safetensors") for name, t in load_file(file).items()}
    sizes = {k: v for k, v in omni.json("files/config.json")["audio_config"].items() if k.startswith(("d_", "enc"))}
    config = transformers.WhisperConfig(**sizes, attn_implementation="sdpa")
    tower = transformers.models.whisper.modeling_whisper.WhisperEncoder(config).eval()
    tower.load_state_dict({name[4:]: tensor for name, tensor in tensors.items() if name.startswith("apm.")})
    frames, steps = spectrogram.shape[1], torch.arange(1500)
    x = gelu(tower.conv2(gelu(tower.conv1(pad(spectrogram, (0, 3000 - frames)))))).T + tower.embed_positions.weight
    mask = (steps // chunk <= steps[:, None] // chunk) & (steps < frames)
    for layer in tower.layers:
        x = layer(x[None], mask[None, None])[0].view(1500, -1)
    first, second = ([tensors[f"audio_projection_layer.linear{n}.{p}"] for p in ("weight", "bias")] for n in (1, 2))
    return linear(linear(tower.layer_norm(x), *first).relu(), *second).view(750, 2, -1).mean(1)[: (frames + 1) // 4]


@pytest.mark.parametrize(("tail", "chunk_seconds"), [(3300, 1.0), (20000, 1.0), (20000, 0)])
@torch.no_grad()
def test_a_long_sounds_last_window_hears_the_authors_padding(tail, chunk_seconds):
    omni = pack("minicpm-o-2.6")
    plan = blueprint(omni.model, audio_chunk_length=chunk_seconds)
    sounds, encoder = (
        plan.family.modalities[-1],
        Model(plan, ["audio"], ReferenceKernels(), None).base.encoders["audio"],
    )
    samples = media("audio", "long.flac")[0][: 480000 + tail]
    layout = sounds.layout(AudioSize(num_samples=len(samples)), sounds.options, Budget())
    _, last = sounds.preprocess(Audio(samples, 16000), layout)
    wanted = padded_window_by_transformers(omni, sounds.log_mel(samples[480000:]), int(50 * chunk_seconds) or 1500)
    torch.testing.assert_close(encoder.encode([last])[0], wanted, atol=1e-4, rtol=1e-4)
