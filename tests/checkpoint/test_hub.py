"""Models and adapters named on the hub, which a stand-in serves from folders."""

import asyncio
import json
import shutil
import threading
from pathlib import Path
from types import SimpleNamespace

import huggingface_hub
import pytest

from engine.support import QWEN, ask, assert_same, greedy
from omnizoo import LLM, AsyncLLM, CheckpointError, InputError, LoRARequest

COMMIT = "c0" * 20
CASE = QWEN.cases["one-image"]
ADAPTER = QWEN.model / "adapters" / QWEN.adapters[0]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    repositories, lookups = {"some/model": QWEN.model, "some/adapter": ADAPTER}, []

    def model_info(name, token, **_):
        lookups.append((name, token, threading.current_thread()))
        files = [SimpleNamespace(rfilename=path.name) for path in repositories[name].iterdir()]
        return SimpleNamespace(sha=COMMIT, siblings=files)

    def download(name, file, cache_dir, **_):
        repository = Path(cache_dir) / f"models--{name.replace('/', '--')}"
        for folder in ("refs", f"snapshots/{COMMIT}"):
            (repository / folder).mkdir(parents=True, exist_ok=True)
        (repository / "refs/main").write_text(COMMIT)
        return shutil.copy(repositories[name] / file, repository / "snapshots" / COMMIT)

    monkeypatch.setattr(huggingface_hub, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    return SimpleNamespace(
        lookups=lookups,
        options={"download_dir": str(tmp_path), "hf_token": "secret", "dtype": "float32", "enable_lora": True},
        model=tmp_path / "models--some--model",
        go_offline=lambda: monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True),
    )


def test_what_was_downloaded_starts_offline_without_a_warning(hub, caplog):
    LLM("some/model", **hub.options)
    hub.go_offline()
    CASE.check(CASE.run(LLM("some/model", **hub.options)))
    assert len(hub.lookups) == 1 and "WARNING" not in caplog.text


@pytest.mark.parametrize("file", ["preprocessor_config.json", "generation_config.json"])
def test_a_half_filled_cache_names_what_it_lacks(hub, caplog, file):
    LLM("some/model", **hub.options)
    hub.go_offline()
    (hub.model / "snapshots" / COMMIT / file).unlink()
    LLM("some/model", **hub.options)
    assert f"has no {file}" in caplog.text
    (hub.model / "trees").mkdir()
    (hub.model / "trees" / f"{COMMIT}.json").write_text(json.dumps({"files": {file: {}}}))
    with pytest.raises(CheckpointError, match=f"lacks {file}"):
        LLM("some/model", **hub.options)


def test_a_half_filled_adapter_is_refused_only_for_what_changes_its_answers(hub, tmp_path):
    def answer(*absent):
        listing = {name: {} for name in (*absent, *(path.name for path in ADAPTER.iterdir()))}
        (trees / f"{COMMIT}.json").write_text(json.dumps({"files": listing}))
        return ask(LLM(QWEN.model, **hub.options), "Go", lora_request=request)

    request = LoRARequest("a", 1, "some/adapter")
    wanted = ask(LLM(QWEN.model, **hub.options), "Go", lora_request=request)
    hub.go_offline()
    (trees := tmp_path / "models--some--adapter" / "trees").mkdir()
    assert_same(spared := answer("tokenizer.json", "extra.pt"), wanted)
    assert any("extra.pt is not read" in warning for warning in spared.warnings)
    with pytest.raises(InputError, match=r"lacks vit\.safetensors"):
        answer("vit.safetensors")


def test_an_adapter_is_looked_up_once_with_the_engines_token_and_folder(hub, tmp_path):
    own = LLM(QWEN.model, **hub.options)
    wanted = ask(QWEN.llm(), "Go", lora_request=LoRARequest("a", 1, ADAPTER))
    for _ in range(2):
        assert_same(ask(own, "Go", lora_request=LoRARequest("a", 1, "some/adapter")), wanted)
    assert [lookup[:2] for lookup in hub.lookups] == [("some/adapter", "secret")]
    assert (tmp_path / "models--some--adapter").is_dir()


def test_a_session_looks_its_adapter_up_off_the_event_loop(hub):
    async def converse():
        async with AsyncLLM(QWEN.model, **hub.options).session(lora_request=LoRARequest("a", 1, "some/adapter")) as s:
            await s.append({"role": "user", "content": "Hello"})
            return [output async for output in s.generate(greedy(2))][-1]

    assert len(asyncio.run(converse()).outputs[0].token_ids) == 2
    [(_, _, thread)] = hub.lookups
    assert thread is not threading.current_thread()
