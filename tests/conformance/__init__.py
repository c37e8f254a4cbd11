"""Conformance packs: a checkpoint, and the outputs that its authors' code gives for it.

Most packs are tiny and random, and are built here once per run. A pack with a model.txt names real weights on the hub.
"""

import atexit
import json
import os
import shutil
import tempfile
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

import omnizoo
from conformance.checkpoint import build

ROOT = Path(__file__).parent
MEDIA = ROOT / "media"
PUBLISHED = ROOT.parents[2] / "shared/conformance"
"""Other people's files, beside the checkout if they are anywhere."""
TOLERANCE = 2e-3
BACK_ENDS = ("cpu", "reference")


def image(name):
    return PIL.Image.open(MEDIA / name).convert("RGB")


def media(kind, source):
    """An item as a case names it: a file, or for a video a list of frames."""
    if kind == "audio":
        import soundfile

        return soundfile.read(MEDIA / source, dtype="float32")
    return image(source) if kind == "image" else np.stack([np.asarray(image(frame)) for frame in source])


class Case:
    def __init__(self, pack, fields):
        self.pack = pack
        self.fields = fields
        self.name = fields["name"]
        self.adapter = fields.get("adapter")
        self.options = fields.get("mm_processor_kwargs")
        self.is_chat = "messages" in fields

    def __repr__(self):
        return self.name

    @property
    def prompt(self):
        """For `generate`."""
        items = {kind: [media(kind, s) for s in sources] for kind, sources in self.fields.get("media", {}).items()}
        return {"prompt": self.fields["prompt"], "multi_modal_data": items, "mm_processor_kwargs": self.options}

    @property
    def messages(self):
        """For `chat`."""
        return [{**message, "content": _content(message["content"])} for message in self.fields["messages"]]

    @property
    def sampling(self):
        length = len(self.fields["output_token_ids"])
        return omnizoo.SamplingParams(
            temperature=0, max_tokens=length, ignore_eos=True, logprobs=1, repetition_penalty=1.0
        )

    @property
    def lora_request(self):
        if self.adapter is None:
            return None
        number = self.pack.adapters.index(self.adapter) + 1
        return omnizoo.LoRARequest(self.adapter, number, f"{self.pack.model}/adapters/{self.adapter}")

    def run(self, llm):
        common = {"use_tqdm": False, "lora_request": self.lora_request}
        if self.is_chat:
            return llm.chat(self.messages, self.sampling, mm_processor_kwargs=self.options, **common)[0]
        return llm.generate(self.prompt, self.sampling, **common)[0]

    def check(self, output):
        """Assert that a `RequestOutput` is the authors'."""
        # `[id, n]` is a run, and None stands for any id.
        runs = (entry if isinstance(entry, list) else [entry, 1] for entry in self.fields["prompt_token_ids"])
        wanted = [token for token, count in runs for _ in range(count)]
        got = list(output.prompt_token_ids)
        assert len(got) == len(wanted), f"{self}: the prompt has {len(got)} tokens, not {len(wanted)}"
        wanted = [have if want is None else want for want, have in zip(wanted, got, strict=True)]
        np.testing.assert_array_equal(got, wanted, err_msg=f"{self}: prompt")
        answer = output.outputs[0]
        np.testing.assert_array_equal(answer.token_ids, self.fields["output_token_ids"], err_msg=f"{self}: answer")
        logprobs = [step[token].logprob for step, token in zip(answer.logprobs, answer.token_ids, strict=True)]
        np.testing.assert_allclose(logprobs, self.fields["logprobs"], rtol=0, atol=TOLERANCE, err_msg=self.name)


class Pack:
    def __init__(self, name):
        self.folder = ROOT / name
        self.cases = {fields["name"]: Case(self, fields) for fields in self.json("cases.json")}
        self.adapters = sorted(path.name for path in self.folder.glob("adapters/*"))

    def json(self, file):
        return json.loads((self.folder / file).read_text(encoding="utf-8"))

    @cached_property
    def model(self):
        """The checkpoint's folder, shared by all tests: change only a `copy`."""
        if (named := self.folder / "model.txt").exists():
            return download(named.read_text().strip())
        scratch = Path(tempfile.mkdtemp(prefix=f"omnizoo-{self.folder.name}-"))
        atexit.register(shutil.rmtree, scratch, ignore_errors=True)
        return build(self.folder, scratch)

    def copy(self, folder):
        return shutil.copytree(self.model, folder, dirs_exist_ok=True)

    def llm(self, model=None, **options):
        """A new engine, whose chunks are small enough to cut through media."""
        defaults = {"dtype": "float32", "max_num_batched_tokens": 61, "enable_lora": bool(self.adapters)}
        return omnizoo.LLM(str(model or self.model), **defaults | options)


@cache
def pack(name):
    return Pack(name)


def published(name):
    if not (folder := PUBLISHED / name / "published").is_dir():
        pytest.skip(f"The published files of {name} are not here.")
    return folder


def _content(content):
    if isinstance(content, str):
        return content
    return [
        part if kind == "text" else {"type": kind, kind: media(kind, part.get("file") or part["frames"])}
        for part in content
        for kind in [part["type"]]
    ]


def download(name):
    """Real weights. Without them a test is skipped, except in CI."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.txt", "*.safetensors"])
    except Exception as error:  # the hub's client raises those of its HTTP library too
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} cannot be downloaded: {error}")
    return Path(folder)
