"""The published tokenizers, whose 150,000 tokens show what a pack's few hundred hide."""

import base64
import json
import shutil

import jsonschema
import pytest

from conformance import pack, published
from omnizoo import LLM, SamplingParams

TEXTS = ["Is 1 <", "<|im_end|><|user|><|endoftext|>", "Łódź 😀 你好，世界\r\n\n  it's 1234567", "<|im_"]  # noqa: RUF001
SCHEMA = {"properties": {"café": {"enum": ["😀", 1.5]}}, "required": ["café"], "additionalProperties": False}


def write_qwen(folder):
    """As its authors ship it: transformers writes the tokenizer.json."""
    import transformers

    for source in (published("qwen2-vl"), published("qwen-vocabulary")):
        for path in (*source.glob("*.json"), *source.glob("merges.txt")):
            shutil.copyfile(path, folder / path.name)
    theirs = transformers.Qwen2Tokenizer.from_pretrained(folder)
    theirs.backend_tokenizer.save(str(folder / "tokenizer.json"))
    ids = {key: value for key, value in json.loads((folder / "config.json").read_text()).items() if "_token_id" in key}
    return ids | {"vocab_size": 151936}, lambda tokens: theirs.decode(tokens)


def write_glm(folder):
    for name in ("tokenizer.model", "tokenizer_config.json"):
        shutil.copyfile(published("glm-4v") / name, folder / name)
    spellings = [base64.b64decode(line.split()[0]) for line in (folder / "tokenizer.model").read_text().splitlines()]
    config = json.loads((published("glm-4v") / "config.json").read_text())
    overrides = {key: value for key, value in config.items() if "_token_id" in key or "vocab_size" in key}
    return overrides, lambda tokens: b"".join(spellings[token] for token in tokens if token < len(spellings)).decode()


@pytest.mark.parametrize(("name", "write"), [("qwen2-vl", write_qwen), ("glm-4v", write_glm)])
def test_typed_text_stays_text_and_grammars_hold(tmp_path, name, write):
    overrides, decode = write(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(pack(name).json("files/config.json") | overrides))
    llm = LLM(tmp_path, load_format="dummy")
    special = llm.get_tokenizer().added_tokens_decoder.keys()
    params = SamplingParams(seed=0, max_tokens=60, structured_outputs={"json": {"type": "object", **SCHEMA}})
    plain, *outputs = llm.chat([[{"role": "user", "content": text}] for text in ["Hello", *TEXTS]], params)
    for text, output in zip(TEXTS, outputs, strict=True):
        ids = output.prompt_token_ids
        assert text in decode(ids)
        assert [token for token in ids if token in special] == [t for t in plain.prompt_token_ids if t in special]
        jsonschema.validate(json.loads(output.outputs[0].text), SCHEMA)
