"""Comparing with a reference, on the tutorial's plugin, built by the tutorial's own steps."""

import json
import re
import runpy
import shutil
import subprocess
import sys
from contextlib import chdir
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file

from conformance import pack
from omnizoo import LLM, SamplingParams
from omnizoo.plugin import CheckpointError, Features, InputError, PluginInfo, Rotary, hookimpl, register_plugin
from omnizoo.testing import (
    ContractError,
    check_plugin,
    compare_with_pack,
    compare_with_transformers,
    make_tiny_checkpoint,
    record_pack,
)
from omnizoo_qwen2_vl.videos import Videos

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "llava"
TUTORIAL = (ROOT / "docs" / "writing-a-plugin.md").read_text(encoding="utf-8")
# Never record this or its sibling again: they stand for the packs that authors have in their repositories.
FIRST_PACK = Path(__file__).parent / "pack-format-1"
AGREES = "Case 0 agrees in token ids, pixels, features, positions, logits. Largest differences: pixels "


def tutorial_files():
    files = {}
    for name, code in re.findall(r'^```\w+ title="(.+?)"\n(.*?)^```$', TUTORIAL, re.MULTILINE | re.DOTALL):
        files[name] = f"{files[name]}\n\n{code}" if name in files else code
    return files


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder, site = tmp_path_factory.mktemp("omnizoo-llava"), tmp_path_factory.mktemp("site")
    for name, code in tutorial_files().items():
        (folder / name).write_text(code, encoding="utf-8")
    shutil.copy(EXAMPLE / "stand_in.py", folder)
    install = ["install", "-q", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, folder]
    subprocess.run([sys.executable, "-m", "pip", *install], check=True)
    with chdir(folder):
        runpy.run_path("stand_in.py")
        runpy.run_path("record.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(site)
        yield folder
    sys.modules.pop("omnizoo_llava", None)


@pytest.fixture
def spoil(project):
    """Put a plugin in the installed one's place, whose family has gone through a function."""
    import omnizoo_llava

    def register(change, contract=(1, 1)):
        @hookimpl
        def omnizoo_family(checkpoint):
            family = omnizoo_llava.omnizoo_family(checkpoint)
            return change(family, family.modalities[0]) or family

        hooks = {"omnizoo_plugin": hookimpl(lambda: PluginInfo(contract=contract)), "omnizoo_family": omnizoo_family}
        register_plugin("llava", type("Spoilt", (), hooks))

    yield register
    register_plugin("llava", None)


def test_the_tutorial_holds_the_example():
    files = tutorial_files()
    assert set(files) == {"pyproject.toml", "omnizoo_llava.py", "record.py", "test_llava.py"}
    assert files == {name: (EXAMPLE / name).read_text(encoding="utf-8") for name in files}
    assert len(files["omnizoo_llava.py"].splitlines()) < 150


def test_the_tutorials_tests_pass_and_print_what_it_shows(project, capsys):
    with chdir(project):
        tests = runpy.run_path("test_llava.py")
        tests["test_it_keeps_the_contract"]()
        tests["test_it_matches_transformers"]()
    report = capsys.readouterr().out
    figures = re.compile(r"(?<=[a-z] )\d(e-\d+)?(?=[,.])")
    assert figures.sub("N", report[report.index("Case 0") :]) in figures.sub("N", TUTORIAL)


def test_a_live_comparison_takes_pictures_as_users_give_them(project, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (401, 733, 3), np.uint8)).save(tmp_path / "a.png")
    chat = [{"role": "user", "content": ["Look: ", {"type": "image", "path": str(tmp_path / "a.png")}]}]
    assert compare_with_transformers(project / "tiny-llava", chat).startswith(AGREES)


def test_stages_that_were_not_compared_are_named(project):
    assert compare_with_transformers(project / "tiny-llava", "Hi").endswith("Not compared: pixels, features.")


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl"])
def test_flat_configs_patches_three_axes_and_video(name, tmp_path):
    frames = np.random.default_rng(0).integers(0, 256, (4, 60, 95, 3), np.uint8)
    parts = [{"type": "image", "image": Image.fromarray(frames[0])}, {"type": "video", "video": (frames, {"fps": 0.5})}]
    chat = [{"role": "user", "content": [*parts, "What?"]}]
    record_pack(make_tiny_checkpoint(pack(name).model, tmp_path / "tiny"), tmp_path / "pack", [chat])
    assert compare_with_pack(tmp_path / "pack").startswith(AGREES)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ContractError, match="features: in video 0"):
        right = Videos.preprocess
        patch.setattr(Videos, "preprocess", lambda *given: list(right(*given))[::-1])
        compare_with_pack(tmp_path / "pack")


def test_a_pack_with_sound(tmp_path):
    sound = np.random.default_rng(0).uniform(-0.5, 0.5, 8000).astype(np.float32), 16000
    chat = [{"role": "user", "content": [{"type": "audio", "audio": sound}, "What?"]}]
    record_pack(make_tiny_checkpoint(pack("qwen2-audio").model, tmp_path / "tiny"), tmp_path / "pack", [chat])
    assert "agrees in token ids, features, positions, logits." in compare_with_pack(tmp_path / "pack")


def extra_newline(family, images):
    right = images.replace
    images.replace = lambda layout, index: [*right(layout, index), "\n"]


def mirrored(family, images):
    right = images.preprocess
    images.preprocess = lambda item, layout: right(ImageOps.mirror(item), layout)


def rows_reversed(family, images):
    right = images.encoder

    def build(weights):
        encoder = right(weights)
        encoder.assemble = lambda outputs, layout: Features(rows=outputs[0].flip(0))
        return encoder

    images.encoder = build


def one_position(family, images):
    right = images.replace
    images.replace = lambda *given: [replace(r, positions=torch.zeros(r.count, dtype=int)) for r in right(*given)]


def other_rotary_base(family, images):
    return replace(family, decoder=replace(family.decoder, rotary=Rotary.plain(family.decoder.head_size, 1e6)))


@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        (extra_newline, "token ids"),
        (mirrored, "pixels"),
        (rows_reversed, "features"),
        (one_position, "positions"),
        (other_rotary_base, "logits"),
    ],
)
def test_the_first_stage_that_differs_is_named(project, spoil, fault, stage):
    spoil(fault)
    with pytest.raises(ContractError, match=f"Case 0 first differs in its {stage}:"):
        compare_with_pack(project / "llava-pack")


def in_decoder(**changes):
    return lambda family, images: replace(family, decoder=replace(family.decoder, **changes))


def in_tower(**changes):
    def spoil(family, images):
        tower, *others = images.encoder.args
        images.encoder = partial(images.encoder.func, replace(tower, block=replace(tower.block, **changes)), *others)

    return spoil


@pytest.fixture(scope="module")
def gelu_pack(project, tmp_path_factory):
    """Both sides have the exact GELU and an epsilon of 1e-6. The vocabulary is large, as published ones are."""
    folder = tmp_path_factory.mktemp("gelu")
    text = {"hidden_act": "gelu", "rms_norm_eps": 1e-6, "vocab_size": 20_000}
    overrides = {"text_config": text, "vision_config": {"hidden_act": "gelu", "layer_norm_eps": 1e-6}}
    tiny = make_tiny_checkpoint(project / "llava-settings", folder / "tiny", overrides=overrides)
    tensors = {name: tensor.clone() for name, tensor in load_file(tiny / "model.safetensors").items()}
    tensors["multi_modal_projector.linear_1.bias"] += 0.5  # so that no seed gives it
    save_file(tensors, tiny / "model.safetensors")
    with (tiny / "tokenizer.json").open("a") as file:
        file.write(" " * 3_000_000)
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (60, 95, 3), np.uint8))
    chat = [{"role": "user", "content": [{"type": "image", "image": picture}, "What?"]}]
    return record_pack(tiny, folder / "pack", ["A question of some length?", chat, chat])


def test_a_pack_is_small_whatever_its_checkpoint_weighs(gelu_pack):
    assert (gelu_pack.parent / "tiny/model.safetensors").stat().st_size > 10_000_000
    assert sum(path.stat().st_size for path in gelu_pack.rglob("*")) < 400_000
    gaps = re.findall(r"(?:features|layers|logits) (\d[\de-]*)", compare_with_pack(gelu_pack))
    assert len(gaps) == 8 and 0 < max(map(float, gaps)) < 2e-5
    check_plugin(gelu_pack / "model", language_model_only=True)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (in_decoder(activation="gelu_tanh"), "Case 0 .* in layer 0, at token 0 .* kind of GELU"),
        (in_decoder(norm_eps=1e-5), "Case 0 .* in layer 0, at token 0 "),
        (in_tower(activation="gelu_tanh"), "Case 1 .* features: in image 0, from row 0 on.* kind of GELU"),
        (in_tower(eps=1e-5), "Case 1 .* features: in image 0, from row 0 on"),
        (in_decoder(sliding_window=9, sliding_layers=(1,)), "Case 0 .* in layer 1, at token 9 \\('o'\\)"),
        (in_decoder(embedding_scale=2.0), "Case 0 .* in the embedding, at token 0 .*embedding_scale"),
        (in_decoder(logit_soft_cap=30.0), "Case 0 .* the answer's token 0.*logit_soft_cap"),
    ],
)
def test_slight_faults_are_noticed_where_they_begin(gelu_pack, spoil, fault, message):
    spoil(fault)
    with pytest.raises(ContractError, match=message):
        compare_with_pack(gelu_pack)


def test_a_plugin_for_1_0_is_told_of_a_slight_fault_and_fails_by_a_gross_one(gelu_pack, spoil, caplog):
    spoil(in_decoder(activation="gelu_tanh"), contract=(1, 0))
    assert re.match("Case 0 agrees .* 1.1 would fail .* kind of GELU", compare_with_pack(gelu_pack))
    assert "kind of GELU" in caplog.text
    spoil(other_rotary_base, contract=(1, 0))
    with pytest.raises(ContractError, match="begins in layer 0"):
        compare_with_pack(gelu_pack)


def test_a_shortened_checkpoint_opens_like_any_other(gelu_pack, tmp_path):
    def answer(folder):
        with LLM(str(folder), dtype="float32") as llm:
            return llm.generate("Hi", SamplingParams(temperature=0, max_tokens=2, logprobs=1))[0].outputs[0].logprobs

    assert answer(gelu_pack / "model") == answer(gelu_pack.parent / "tiny")
    again = record_pack(gelu_pack / "model", tmp_path / "again", ["Hi"])
    assert {path.name for path in (again / "model").iterdir()} == {path.name for path in gelu_pack.glob("model/*")}


def test_layers_are_followed_across_chunks(project):
    assert re.search(r"layers \d", compare_with_pack(project / "llava-pack", max_num_batched_tokens=301))


@pytest.mark.parametrize("name", ["case-1.safetensors.xz", "model/tokenizer.json.xz", "model/seeded.json"])
def test_a_pack_with_a_file_cut_short_says_so(gelu_pack, tmp_path, name):
    path = shutil.copytree(gelu_pack, tmp_path / "pack") / name
    path.write_bytes(path.read_bytes()[:-40])
    with pytest.raises(CheckpointError, match="damaged"):
        compare_with_pack(tmp_path / "pack")


def test_a_pack_of_the_first_format_opens_and_still_finds_faults(project, spoil):
    report = compare_with_pack(FIRST_PACK)
    assert report.startswith(AGREES) and report.endswith("Not compared: layers.")
    for fault, stage in ((mirrored, "pixels"), (rows_reversed, "features"), (other_rotary_base, "logits")):
        spoil(fault)
        with pytest.raises(ContractError, match=f"first differs in its {stage}:"):
            compare_with_pack(FIRST_PACK)


def test_a_pack_of_the_second_format_opens(project):
    assert compare_with_pack(FIRST_PACK.with_name("pack-format-2")).startswith(AGREES)


def test_llava_reads_the_names_that_the_published_checkpoint_has(project, tmp_path):
    path = shutil.copytree(FIRST_PACK, tmp_path / "pack") / "model" / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    published = {re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", n): n for n in tensors}
    save_file({new: tensors[old] for new, old in published.items()}, path)
    assert compare_with_pack(tmp_path / "pack").startswith(AGREES)


def test_llavas_defaults_are_those_of_transformers(project):
    import omnizoo_llava
    from transformers import CLIPVisionConfig, LlamaConfig

    for ours, theirs in ((omnizoo_llava.TEXT, LlamaConfig()), (omnizoo_llava.VISION, CLIPVisionConfig())):
        assert ours == {key: getattr(theirs, key) for key in ours}


@pytest.mark.parametrize(
    ("index", "message"),
    [
        ({"format": 3}, "Upgrade omnizoo"),
        ({"format": 2, "cases": [{}]}, "damaged"),
        ({"format": 1, "cases": []}, "no cases"),
        ({"format": 1, "cases": [{}]}, "damaged"),
    ],
)
def test_a_pack_that_cannot_be_read_says_why(tmp_path, index, message):
    (tmp_path / "pack.json").write_text(json.dumps(index))
    with pytest.raises(CheckpointError, match=message):
        compare_with_pack(tmp_path)


def test_the_seed_decides_the_weights(project, tmp_path):
    def weights(folder):
        return (folder / "model.safetensors").read_bytes()

    same, other = (make_tiny_checkpoint(project / "llava-settings", tmp_path / str(s), seed=s) for s in (0, 1))
    assert weights(project / "tiny-llava") == weights(same) != weights(other)


def test_nothing_is_overwritten(project):
    with pytest.raises(InputError, match="not an empty folder"):
        make_tiny_checkpoint(project / "llava-settings", project / "tiny-llava")
    with pytest.raises(InputError, match="not an empty folder"):
        record_pack(project / "tiny-llava", project / "llava-pack", ["Hi"])


def test_a_checkpoints_code_is_neither_run_nor_copied(project, tmp_path):
    model = shutil.copytree(project / "tiny-llava", tmp_path / "model")
    (model / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    classes = dict.fromkeys(("AutoConfig", "AutoModelForImageTextToText", "AutoProcessor"), "own.Own")
    config = json.loads((model / "config.json").read_text()) | {"auto_map": classes}
    (model / "config.json").write_text(json.dumps(config))
    record_pack(make_tiny_checkpoint(model, tmp_path / "tiny"), tmp_path / "pack", ["Hi"])
    (model / "config.json").write_text(json.dumps(config | {"model_type": "own"}))
    with pytest.raises(CheckpointError, match="never run"):
        compare_with_transformers(model, "Hi")
    assert not (tmp_path / "ran").exists()
    assert list(tmp_path.rglob("*.py")) == [model / "own.py"]
