"""GGUF files, written here with the `gguf` package's own names and quantisers: finding, checking and reading them."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Type
from safetensors.torch import load_file, save_file

from conformance import pack
from engine.support import QWEN, about, ask, assert_same, picture
from omnizoo import LLM, CheckpointError, EngineArgs, InputError, LoRARequest, SamplingParams
from omnizoo.batch.settings import describe_settings
from omnizoo.checkpoint.gguf.blocks import as_quantized
from omnizoo.checkpoint.gguf.header import read_header
from omnizoo.checkpoint.gguf.tensors import GgufTensors
from omnizoo.cli import main
from omnizoo.plugin import GgufMapping, GgufTensor
from omnizoo.startup.config import configure

CASE = QWEN.cases["one-image"]
COMMIT = "c1" * 20
TEXT_CONFIG = {"model_type": "qwen2", "architectures": ["Qwen2ForCausalLM"], "vocab_size": 64, "num_hidden_layers": 1}
TEXT_CONFIG |= {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
EXACT = "Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS"


def original():
    return {name: tensor.float().numpy() for name, tensor in load_file(QWEN.model / "model.safetensors").items()}


def type_of(name, values):
    """Mixed as uploads are: a layer's queries, keys and values differ."""
    if values.ndim != 2 or values.shape[1] % 32:
        return Type.F32
    return Type.Q5_1 if "v_proj" in name else Type.Q4_0 if "mlp" in name else Type.Q8_0


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_text(path, *, quantized=False, base=None, numbers=None, **options):
    writer = gguf.GGUFWriter(path, "qwen2vl", **options)
    config = json.loads((QWEN.model / "config.json").read_text())
    writer.add_head_count(config["num_attention_heads"])
    vocabulary = json.loads((QWEN.model / "tokenizer.json").read_text())["model"]["vocab"]
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    writer.add_token_types([gguf.TokenType.NORMAL] * len(vocabulary))
    for key, number in (numbers or {}).items():
        (writer.add_uint32 if isinstance(number, int) else writer.add_float32)(key, number)
    if base:
        writer.add_base_model_repo_url(0, f"https://huggingface.co/{base}")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2VL, config["num_hidden_layers"])
    for name, values in original().items():
        if not name.startswith("visual."):
            stored = type_of(name, values) if quantized else Type.F32
            writer.add_tensor(
                names.get_name(name, (".weight", ".bias")), gguf.quantize(values, stored), raw_dtype=stored
            )
    finish(writer)
    return path


def write_mmproj(path, *, swapped=False):
    writer, names = gguf.GGUFWriter(path, "clip"), gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 32)
    for name, values in original().items():
        if "patch_embed" in name:
            writer.add_tensor("v.patch_embd.weight", values[:, :, 0].copy())
            writer.add_tensor("v.patch_embd.weight.1", values[:, :, 1].copy())
        elif ".qkv." in name:
            for letter, part in zip("qkv", np.split(values, 3), strict=True):
                writer.add_tensor(names.get_name(name.replace("qkv", letter), (".weight", ".bias")), part)
        elif name.startswith("visual."):
            if swapped:
                name = name.replace("fc1", "fc2") if "fc1" in name else name.replace("fc2", "fc1")
            writer.add_tensor(names.get_name(name, (".weight", ".bias")), values)
    finish(writer)


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    write_text(folder / "tiny-F32.gguf")
    write_mmproj(folder / "mmproj-tiny-F32.gguf")
    return folder


@pytest.fixture
def bare(written, tmp_path):
    return shutil.copytree(written, tmp_path / "bare")


@pytest.fixture
def folder(bare):
    for path in QWEN.model.glob("*.json"):
        shutil.copy(path, bare)
    return bare


@pytest.fixture
def hub(bare, tmp_path, monkeypatch):
    repositories, downloads = {"some/model": QWEN.model, "some/model-GGUF": bare}, []

    def model_info(name, **_):
        paths = (path.relative_to(repositories[name]) for path in repositories[name].rglob("*") if path.is_file())
        return SimpleNamespace(sha=COMMIT, siblings=[SimpleNamespace(rfilename=path.as_posix()) for path in paths])

    def download(name, file, cache_dir, **_):
        repository = Path(cache_dir) / f"models--{name.replace('/', '--')}"
        target = repository / "snapshots" / COMMIT / file
        target.parent.mkdir(parents=True, exist_ok=True)
        if file == "config.json":
            (repository / "refs").mkdir()
            (repository / "refs/main").write_text(COMMIT)
        downloads.append(file)
        return shutil.copy(repositories[name] / file, target)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return SimpleNamespace(downloads=downloads, options={"download_dir": str(tmp_path / "cache")})


def opened(model, **options):
    return configure(EngineArgs(model=model, **options)).checkpoint


def random_blocks(stored):
    """Any bytes are a block, once its scales are finite and modest."""
    data = np.random.default_rng(0).integers(0, 256, (4000, gguf.GGML_QUANT_SIZES[stored][1]), dtype=np.uint8)
    with np.errstate(all="ignore"):
        data = data[np.abs(gguf.dequantize(data, stored)).max(1) < 1e4]
    return data[:48].reshape(6, -1)


@pytest.mark.parametrize("name", EXACT.split())
def test_a_block_type_keeps_every_value(name):
    data = random_blocks(Type[name])
    np.testing.assert_array_equal(as_quantized(data, Type[name]).dequantize(), gguf.dequantize(data, Type[name]))


@pytest.mark.parametrize("name", ["IQ2_XS", "IQ3_S", "MXFP4"])
def test_a_rare_type_is_within_half_a_step_of_eight_bits(name):
    data = random_blocks(Type[name])
    got, wanted = as_quantized(data, Type[name]).dequantize().numpy(), gguf.dequantize(data, Type[name])
    errors, largest = (np.abs(values).reshape(-1, 32).max(1) for values in (got - wanted, wanted))
    assert (errors <= largest / 253).all()


def test_a_folder_gives_the_authors_answer_and_says_what_it_read(folder, caplog):
    caplog.set_level("INFO", "omnizoo")
    CASE.check(CASE.run(QWEN.llm(folder)))
    assert "tiny-F32.gguf and mmproj-tiny-F32.gguf, with settings from the files beside it" in caplog.text
    assert "WARNING" not in caplog.text


def test_by_default_float_matrices_are_kept_in_the_originals_bfloat16(folder):
    engines = QWEN.llm(folder, dtype="auto"), QWEN.llm(dtype="auto")
    assert engines[0].memory_plan.weight_bytes == engines[1].memory_plan.weight_bytes
    assert_same(*(ask(llm, about(picture(0))) for llm in engines))


@pytest.mark.parametrize("kernels", ["cpu", "reference"])
def test_mixed_types_give_the_answers_of_their_values_with_an_adapter_too(folder, tmp_path, kernels):
    file = write_text(folder / "tiny-Q4_0.gguf", quantized=True)
    widened, tensors = Path(QWEN.copy(tmp_path / "widened")), original()
    for name, values in tensors.items():
        stored = Type.F32 if name.startswith("visual.") else type_of(name, values)
        tensors[name] = torch.from_numpy(gguf.dequantize(gguf.quantize(values, stored), stored))
    save_file(tensors, widened / "model.safetensors")
    assert {scheme.bits for scheme in opened(file).tensors.schemes.values()} == {4, 5, 8}
    engines = QWEN.llm(file, kernels=kernels), QWEN.llm(widened, kernels=kernels)
    for adapter in (None, LoRARequest("a", 1, QWEN.model / "adapters" / QWEN.adapters[0])):
        assert_same(*(ask(llm, about(picture(0)), lora_request=adapter) for llm in engines))


def test_an_older_mmproj_with_its_mlp_names_swapped_is_read(folder, tmp_path):
    write_mmproj(tmp_path / "old.gguf", swapped=True)
    CASE.check(CASE.run(QWEN.llm(folder, mmproj=tmp_path / "old.gguf")))


def test_the_hub_gives_one_types_shards_and_one_mmproj_which_then_start_offline(hub, bare, monkeypatch):
    (bare / "Q4_K_M").mkdir()
    write_text(bare / "Q4_K_M/tiny-Q4_K_M.gguf", split_max_tensors=20)
    shutil.copy(bare / "mmproj-tiny-F32.gguf", bare / "mmproj-tiny-Q8_0.gguf")
    (bare / "README.md").write_text("---\nbase_model:\n- some/model\n---\n")
    QWEN.llm("some/model-GGUF:q4_k_m", **hub.options)
    shards = sorted(f"Q4_K_M/{path.name}" for path in (bare / "Q4_K_M").iterdir())
    weights = [file for file in hub.downloads if file.endswith((".gguf", ".safetensors"))]
    assert len(shards) > 1 and weights == [*shards, "mmproj-tiny-F32.gguf"]
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    CASE.check(CASE.run(QWEN.llm("some/model-GGUF:Q4_K_M", **hub.options)))


def test_settings_come_from_the_base_model_or_an_option_and_are_otherwise_asked_for(hub, bare, caplog):
    caplog.set_level("INFO", "omnizoo")
    with pytest.raises(CheckpointError, match=r"(?s)Pass hf_config_path=.*names no base model"):
        opened(bare)
    for option in ("tokenizer", "hf_config_path"):
        assert opened(bare, **{option: QWEN.model}).files.folder == QWEN.model
        assert f"given as {option}=" in caplog.text
    write_text(bare / "tiny-F32.gguf", base="some/model")
    opened("some/model-GGUF", language_model_only=True, **hub.options)
    assert "some/model, which its metadata names" in caplog.text
    assert not any("mmproj" in file for file in hub.downloads) and "WARNING" not in caplog.text


def test_a_choice_among_files_is_listed(folder):
    shutil.copy(folder / "tiny-F32.gguf", folder / "tiny-UD-Q4_K_XL.gguf")
    for model, fault in ((folder, "several GGUFs"), (f"{folder}:Q4_K", "no GGUF of the type Q4_K")):
        with pytest.raises(CheckpointError, match=f"{fault}.*one of F32, UD-Q4_K_XL"):
            opened(model)
    for tag in ("Q4_K_XL", "tiny-UD-Q4_K_XL.gguf"):
        assert opened(f"{folder}:{tag}").tensors.paths[0].name == "tiny-UD-Q4_K_XL.gguf"


def test_a_folder_with_both_formats_means_the_original(folder):
    shutil.copy(QWEN.model / "model.safetensors", folder)
    assert [opened(folder, load_format=name).tensors.method for name in ("auto", "gguf")] == [None, "gguf"]


def test_another_models_mmproj_is_left_alone_and_images_are_then_refused(folder, caplog):
    (folder / "below").mkdir()
    shutil.copy(folder / "mmproj-tiny-F32.gguf", folder / "below/mmproj-F16.gguf")
    llm = LLM(shutil.copy(folder / "tiny-F32.gguf", folder / "other-F32.gguf"), dtype="float32")
    assert "has no mmproj beside it" in caplog.text
    assert_same(ask(llm, "Go"), ask(QWEN.llm(), "Go"))
    with pytest.raises(InputError, match="image"):
        ask(llm, about(picture(0)))


def test_settings_of_another_model_are_refused(folder, capsys):
    with pytest.raises(CheckpointError, match=r"attention\.head_count is \d+, not 8.*hf_config_path="):
        opened(folder, hf_overrides={"num_attention_heads": 8, "head_dim": 32})
    with pytest.raises(CheckpointError, match="of the wrong shape"):
        opened(folder, hf_overrides={"intermediate_size": 8})
    with pytest.raises(CheckpointError, match="its architecture is qwen2vl, not qwen3vl"):
        opened(folder, hf_config_path=pack("qwen3-vl").model, tokenizer=QWEN.model)
    with pytest.raises(CheckpointError, match="has no GGUF mapping yet"):
        opened(folder, hf_config_path=pack("glm-ocr").model, tokenizer=QWEN.model)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = saved["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    with pytest.raises(CheckpointError, match=r"is 'a' in tiny-F32\.gguf, but 'b'.*tokenizer="):
        LLM(folder)
    assert main(["inspect", str(folder)]) != 0 and "but 'b'" in capsys.readouterr().err


@pytest.mark.parametrize("length", [0, 100, -100])
def test_a_cut_file_is_refused(folder, length):
    (file := folder / "tiny-F32.gguf").write_bytes(file.read_bytes()[:length])
    with pytest.raises(CheckpointError, match="cannot be read as a GGUF"):
        opened(file)


def test_what_is_not_a_language_models_gguf_is_refused(folder):
    with pytest.raises(CheckpointError, match="only the encoders"):
        opened(folder / "mmproj-tiny-F32.gguf")
    with pytest.raises(CheckpointError, match="There is no file"):
        opened(folder / "absent.gguf")
    with pytest.raises(InputError, match="mmproj is for a GGUF"):
        opened(QWEN.model, mmproj="a.gguf")


def test_reordered_rows_do_not_hide_a_config_that_is_too_small(written):
    entries = read_header(written / "tiny-F32.gguf").entries
    mapping = GgufMapping(architectures=("qwen2vl",), tensors=[GgufTensor("q.{}", "blk.{}.attn_q", rows=[1, 0])])
    with pytest.raises(
        CheckpointError, match=r"blk\.N\.attn_q of tiny-F32\.gguf has \d+ rows, but the config gives it 2"
    ):
        GgufTensors(entries, mapping)


@pytest.mark.parametrize("key", ["eos", "eot"])
def test_a_stop_token_that_only_the_metadata_has_ends_the_answer(folder, key):
    question = "Go", SamplingParams(temperature=0, max_tokens=4)
    first = QWEN.llm(folder).generate(*question)[0].outputs[0].token_ids[0]
    write_text(folder / "tiny-F32.gguf", numbers={f"tokenizer.ggml.{key}_token_id": first})
    answer = QWEN.llm(folder).generate(*question)[0].outputs[0]
    assert answer.finish_reason == "stop" and len(answer.token_ids) <= 1


def test_rotary_scaling_that_only_the_metadata_has_is_warned_of(folder, caplog):
    opened(write_text(folder / "tiny-F32.gguf", numbers={"qwen2vl.rope.scaling.factor": 4.0}))
    assert "scaled by 4" in caplog.text


def test_hidden_files_that_macos_leaves_on_a_drive_are_no_candidates(folder):
    for path in list(folder.glob("*.gguf")):
        path.with_name(f"._{path.name}").write_bytes(bytes(4096))
    assert [path.name for path in opened(folder).tensors.paths] == ["tiny-F32.gguf", "mmproj-tiny-F32.gguf"]


@pytest.mark.parametrize("index", [0, -1])
def test_a_missing_shard_is_named(folder, index):
    write_text(folder / "tiny-Q8_0.gguf", split_max_tensors=20)
    (shard := sorted(folder.glob("tiny-Q8_0-*"))[index]).unlink()
    with pytest.raises(CheckpointError, match=f"has no {shard.name}"):
        opened(f"{folder}:Q8_0")


@pytest.mark.parametrize(
    ("name", "neighbour", "is_doubted"),
    [
        ("mmproj-other-F16", None, True),
        ("mmproj-F16", "other-F16", True),
        ("mmproj-model-f16", "tiny-Q8_0", False),
        ("tiny-BF16-mmproj", "other-F16", False),
    ],
)
def test_an_mmproj_that_may_be_another_models_is_warned_of(folder, caplog, name, neighbour, is_doubted):
    (folder / "mmproj-tiny-F32.gguf").rename(folder / f"{name}.gguf")
    if neighbour:
        (folder / f"{neighbour}.gguf").touch()
    opened(folder / "tiny-F32.gguf")
    assert ("may be another model's" in caplog.text) == is_doubted


def test_a_wrong_mmproj_is_named(folder):
    with pytest.raises(CheckpointError, match=r"tiny-F32\.gguf is not an mmproj"):
        opened(folder, mmproj="tiny-F32.gguf")
    (text := folder / "text").mkdir()
    (text / "config.json").write_text(json.dumps(TEXT_CONFIG))
    with pytest.raises(CheckpointError, match="takes only text"):
        opened(folder, hf_config_path=text, tokenizer=QWEN.model, mmproj="mmproj-tiny-F32.gguf")
    writer = gguf.GGUFWriter(folder / "mmproj-tiny-F32.gguf", "clip")
    writer.add_tensor("mm.0.weight", np.zeros((2, 2), np.float32))
    finish(writer)
    with pytest.raises(CheckpointError, match=r"mmproj-tiny-F32\.gguf.*mmproj="):
        opened(folder)


def test_what_loaded_before_ggufs_and_quantised_checkpoints_did_still_loads(folder):
    (folder / "tiny-F32.gguf").unlink()
    assert opened(folder, load_format="dummy").tensors.method is None
    only_pruned = {"compression_config": {"sparsity_config": {"format": "dense"}}}
    assert opened(QWEN.model, hf_overrides=only_pruned).tensors.method is None


def test_a_batch_job_knows_a_gguf_by_where_its_files_are(folder, monkeypatch):
    def described(place):
        args = EngineArgs(f"{place}:F32", hf_config_path=place, mmproj=f"{place}/mmproj-tiny-F32.gguf")
        return describe_settings(args, {}, None)

    monkeypatch.chdir(folder.parent)
    assert described(folder.name) == described(str(folder))
