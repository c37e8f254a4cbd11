"""A second start maps what the first one packed, and answers with the same bits."""

import errno
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save, save_file

from checkpoint.quantisers import gptq, write_pair
from checkpoint.test_gguf import write_mmproj, write_text
from engine.support import QWEN, about, ask, chosen_logprobs, greedy, picture
from omnizoo import LLM, InputError
from omnizoo.kernels.cpu import available_instruction_sets
from omnizoo.model.loading import disk_cache
from omnizoo.model.loading.store import WeightStore
from omnizoo.plugin import hookimpl, register_plugin
from omnizoo.startup import cache_key, config, machine
from omnizoo_qwen2_vl import omnizoo_family, omnizoo_plugin

pytestmark = pytest.mark.skipif(not available_instruction_sets(), reason="the native kernels were not built")
OPTIONS = {"max_model_len": 256, "limit_mm_per_prompt": {"image": {"width": 112, "height": 112}, "video": 0}}
DOWN = "model.layers.0.mlp.down_proj.weight"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    """Turned on for tiny models. `packed` has what the last start did not find in it."""
    monkeypatch.setenv("OMNIZOO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OMNIZOO_CACHE_GIB")
    monkeypatch.setattr(cache_key, "_LEAST_VALUES", 0)
    folder, packed, pack = tmp_path / "cache/weights", [], WeightStore.pack
    monkeypatch.setattr(WeightStore, "pack", lambda store, spec, read: packed.append(spec) or pack(store, spec, read))

    def start(model=QWEN.model, quantization="int8", **options):
        packed.clear()
        return LLM(model, quantization=quantization, **OPTIONS | options)

    def answer(*model, **options):
        with start(*model, **options) as llm:
            return bits(llm)

    def uncached(*model, **options):
        with monkeypatch.context() as patch:
            patch.setenv("OMNIZOO_CACHE_GIB", "0")
            return answer(*model, **options)

    def files():
        return set(folder.glob("*"))

    return SimpleNamespace(folder=folder, packed=packed, start=start, answer=answer, uncached=uncached, files=files)


@pytest.fixture
def model(tmp_path):
    return shutil.copytree(QWEN.model, tmp_path / "model", copy_function=shutil.copyfile)


def bits(llm):
    [answer] = ask(llm, about(picture(0)), greedy(4)).outputs
    return answer.token_ids, chosen_logprobs(answer)


def overwrite(model):
    """In place, with the same size and `mtime`, and too little for samples to notice."""
    path = model / "model.safetensors"
    before, tensors = path.stat(), {name: tensor.clone() for name, tensor in load_file(path).items()}
    old = save({DOWN: tensors[DOWN][:1]})[-64:]
    with path.open("r+b") as file:
        file.seek(path.read_bytes().index(old))
        file.write(bytes(len(old)))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def with_a_spike(model, _):
    tensors = {name: tensor.clone() for name, tensor in load_file(model / "model.safetensors").items()}
    tensors[DOWN][:, 3] *= 20
    save_file(tensors, model / "model.safetensors")
    return model, "int4"


def as_gguf(model, _):
    write_mmproj(model / "mmproj-F32.gguf")
    return write_text(model / "model-Q4_0.gguf", quantized=True), None


def as_gptq(_, folder):
    return write_pair(QWEN, folder, gptq(desc_act=True, sym=False))[0], None


@pytest.mark.parametrize("form", [lambda model, _: (model, "int8"), with_a_spike, as_gguf, as_gptq])
def test_a_second_start_packs_nothing_and_gives_the_same_bits(cache, model, tmp_path, form):
    given = form(model, tmp_path)
    first = cache.answer(*given)
    assert cache.packed and len(cache.files()) == 1
    assert cache.answer(*given) == first and not cache.packed


def test_other_weights_under_the_same_path(cache, model):
    old = cache.answer(model)
    overwrite(model)
    assert old != cache.answer(model) == cache.uncached(model)


def test_weights_that_change_during_a_start_are_not_kept(cache, model, monkeypatch):
    fill = WeightStore.fill_cache
    monkeypatch.setattr(WeightStore, "fill_cache", lambda store: overwrite(model) or fill(store))
    cache.answer(model)
    assert not cache.files()


def test_a_link_that_moves_during_a_start_spoils_no_later_one(cache, model, tmp_path, monkeypatch):
    old = write_text(tmp_path / "old.gguf", quantized=True)
    new = write_text(tmp_path / "new.gguf", quantized=True, numbers={"a.key.that.moves.every.tensor": 1})
    (link := model / "model-Q4_0.gguf").symlink_to(old)
    choose = config.choose_kernels

    def start():
        cache.start(link, None, language_model_only=True, limit_mm_per_prompt=None).shutdown()

    with monkeypatch.context() as patch:
        patch.setattr(config, "choose_kernels", lambda *args: link.unlink() or link.symlink_to(new) or choose(*args))
        start()
    start()
    assert cache.packed


def test_other_settings_and_plugins_have_their_own_files(cache, monkeypatch):
    class Swapping:
        aliases = None
        omnizoo_plugin = staticmethod(omnizoo_plugin)

        @hookimpl
        def omnizoo_family(self, checkpoint):
            family = omnizoo_family(checkpoint)
            return replace(family, aliases={**family.aliases, **(self.aliases or {})})

    cache.answer()
    for options in ({"quantization": "int4"}, {"dtype": "float16"}, {"hf_overrides": {"rms_norm_eps": 1e-4}}):
        cache.start(**options).shutdown()
        assert cache.packed
    if len(available_instruction_sets()) > 1:
        monkeypatch.setenv("OMNIZOO_CPU_ISA", "portable")
        cache.start().shutdown()
        assert cache.packed
    register_plugin("swapping", plugin := Swapping())
    try:
        plain = cache.answer(plugin="swapping")
        plugin.aliases = {"model.layers.0.": "model.layers.1.", "model.layers.1.": "model.layers.0."}
        assert cache.answer(plugin="swapping") != plain
    finally:
        register_plugin("swapping", None)


def test_a_file_grows_to_hold_an_encoder_and_serves_without_it(cache):
    cache.start(language_model_only=True, limit_mm_per_prompt=None).shutdown()
    cache.answer()
    assert cache.packed and all(spec.shapes[0][0].startswith("visual.") for spec in cache.packed)
    cache.start(language_model_only=True, limit_mm_per_prompt=None).shutdown()
    assert not cache.packed and len(cache.files()) == 1


def test_a_damaged_file_is_rebuilt(cache):
    wanted = cache.answer()
    [path] = cache.files()
    whole = path.read_bytes()
    flipped = whole[:-1000] + bytes([whole[-1000] ^ 1]) + whole[-999:]
    for damaged in (b"", whole[:-1], flipped, whole.replace(b"int8", b"int4", 1), whole.replace(b'"U8"', b'"I8"')):
        assert damaged != whole
        path.write_bytes(damaged)
        assert cache.answer() == wanted
    assert cache.answer() == wanted and not cache.packed


def test_two_first_starts_at_once_and_deleting_under_a_running_engine(cache):
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: cache.answer(), range(2))
    with cache.start() as llm:
        assert not cache.packed and len(cache.files()) == 1
        shutil.rmtree(cache.folder.parent)
        assert bits(llm) == first == second


def test_a_file_that_is_deleted_while_it_is_being_opened(cache, monkeypatch):
    wanted, from_file = cache.answer(), torch.UntypedStorage.from_file
    [path] = cache.files()

    def deleting_first(name, *args, **options):
        if Path(name) == path:
            path.unlink()
        return from_file(name, *args, **options)

    monkeypatch.setattr(torch.UntypedStorage, "from_file", deleting_first)
    assert cache.answer() == wanted and cache.packed


def test_only_its_owner_reads_a_file_and_a_killed_writers_is_removed(cache, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda draft, _: os.link(draft, draft.replace(".packed", "_.packed")))
        cache.answer()
    [left] = cache.files()
    cache.answer()
    [path] = cache.files()
    assert path != left and path.stat().st_mode & 0o077 == 0


def test_a_live_writers_file_is_spared(cache, monkeypatch):
    def replace_after_another_start(draft, path, replace=os.replace):
        disk_cache._make_room(0)
        replace(draft, path)

    monkeypatch.setattr(os, "replace", replace_after_another_start)
    cache.start().shutdown()
    assert len(cache.files()) == 1


def test_another_release_of_gguf_packs_anew(cache, model, monkeypatch):
    path, _ = as_gguf(model, None)
    cache.start(path, None).shutdown()
    monkeypatch.setattr(cache_key, "version", lambda package: "99")
    cache.start(path, None).shutdown()
    assert len(cache.files()) == 2


def test_a_user_without_a_home_gets_no_folder_named_tilde(cache, monkeypatch, tmp_path, caplog):
    for name in ("OMNIZOO_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(os, "getuid", lambda: 2**31 - 7)
    monkeypatch.chdir(tmp_path)
    cache.answer()
    assert "no home folder" in caplog.text and not list(tmp_path.iterdir())


def test_the_least_recently_used_file_makes_room(cache, monkeypatch):
    def file_for(eps):
        before = cache.files()
        cache.start(hf_overrides={"rms_norm_eps": eps}).shutdown()
        return cache.files() - before

    [used], [idle] = file_for(1e-4), file_for(2e-4)
    (stranger := cache.folder / "my-model.packed").touch()
    os.utime(used, (1, 1)), os.utime(idle, (2, 2)), os.utime(stranger, (0, 0))
    monkeypatch.setenv("OMNIZOO_CACHE_GIB", str(2.5 * used.stat().st_size / 2**30))
    assert not file_for(1e-4)
    [new] = file_for(3e-4)
    assert cache.files() == {used, new, stranger}


def no_space(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    "hinder",
    [
        lambda patch, _: patch.setenv("OMNIZOO_CACHE_GIB", "1e-6"),
        lambda patch, _: patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=4096)),
        lambda patch, _: patch.setattr(os, "replace", no_space),
        lambda _, folder: folder.parent.touch(),
    ],
    ids=["bound", "little-space", "failed-write", "no-folder"],
)
def test_what_cannot_be_kept_costs_a_line_in_the_log(cache, monkeypatch, caplog, hinder):
    hinder(monkeypatch, cache.folder)
    cache.answer()
    assert caplog.text.count("are not kept") == 1 and not cache.files()


def test_who_never_writes(cache, monkeypatch):
    for options in ({"quantization": None}, {"load_format": "dummy"}, {"kernels": "reference"}):
        cache.start(**options).shutdown()
    cache.uncached()
    monkeypatch.setenv("OMNIZOO_CACHE_GIB", "plenty")
    with pytest.raises(InputError, match="OMNIZOO_CACHE_GIB is 'plenty'"):
        cache.start()
    monkeypatch.delenv("OMNIZOO_CACHE_GIB")
    monkeypatch.setattr(cache_key, "_LEAST_VALUES", 10**7)
    cache.start().shutdown()
    assert not cache.folder.parent.exists()


def test_mapped_weights_do_not_count_as_free_memory(cache, monkeypatch):
    monkeypatch.setattr(machine, "_figure", lambda path, _: 1 << 23 if path == Path("/proc/meminfo") else None)

    def planned_for():
        with cache.start(quantization=None) as llm:
            return llm.memory_plan.total_bytes

    cache.answer()
    [path], alone = cache.files(), planned_for()
    with cache.start():
        assert 0.5 < (alone - planned_for()) / path.stat().st_size <= 1
    assert planned_for() == alone


@pytest.mark.parametrize(("second", "status"), [([2.9, 3.5, 4.1], 0), ([3.1, 3.2, 3.3], 1), ([2.0, 3.3, 3.4], 1)])
def test_the_benchmark_counts_what_is_left_to_the_first_request(monkeypatch, second, status):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    from benchmarks import start_time

    launches = iter([[9.0, 9.1, 9.2], second, [1.0]])
    monkeypatch.setattr(start_time, "_seconds", lambda *_, **__: next(launches))
    monkeypatch.setattr(os, "sync", lambda: None)
    assert start_time.main(["model=int8", "--rounds", "1"]) == status
