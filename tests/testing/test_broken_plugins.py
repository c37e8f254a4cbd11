"""Qwen2-Audio's plugin, broken in one way at a time. The kit must name the check, the member and the input."""

import importlib
import itertools
import re
import sys
from dataclasses import dataclass, field, replace
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

import omnizoo_qwen2_audio
from conformance import pack
from omnizoo import CheckpointError, InputError
from omnizoo.cli import main
from omnizoo.layers import Linear
from omnizoo.plugin import AudioSize, Features, Layout, Options, Rows, option, register_plugin
from omnizoo.testing import ContractError, check_plugin
from omnizoo_qwen2_audio import QwenAudioFormat
from omnizoo_qwen2_audio.sounds import SoundEncoder, Sounds

PACK = pack("qwen2-audio")
SOUND = r"on audio of \d+ samples"
SOURCE = """\
from omnizoo.plugin import PluginInfo, hookimpl
{imports}

@hookimpl
def omnizoo_plugin():
    return PluginInfo(contract=(1, 0))

@hookimpl
def omnizoo_family(checkpoint):
    return make_family(checkpoint)
"""


class MiscountsRarely(Sounds):
    def replace(self, layout, index):
        return super().replace(replace(layout, num_rows=min(layout.num_rows, 700)), index)


class MisplacesRows(Sounds):
    def replace(self, layout, index):
        return [Rows(count=layout.num_rows, token="<|AUDIO|>", positions=torch.zeros(3, layout.num_rows).long())]


class CrashesOnShortSounds(Sounds):
    def layout(self, size, options, budget):
        return Layout(num_rows=size.num_samples // (size.num_samples // 2), piece_costs=(1,))


class ShrinksSilently(Sounds):
    def layout(self, size, options, budget):
        layout = super().layout(size, options, budget)
        return replace(layout, num_rows=min(layout.num_rows, budget.max_rows or layout.num_rows))


class ModestDummy(Sounds):
    def dummy(self, limit, options):
        return [AudioSize(num_samples=limit.length or 400_000)]


@dataclass(frozen=True, kw_only=True)
class HiddenOptions(Options):
    gain: float = field(default=1.0, repr=False)


class HidesAnOption(Sounds):
    options = HiddenOptions()


class UndecoratedOptions(Options):
    gain: float = option(1.0)


class ForgetsTheDecorator(Sounds):
    options = UndecoratedOptions()


class GivesTwoPieces(Sounds):
    def preprocess(self, item, layout):
        return [*super().preprocess(item, layout)] * 2


class Drifts(Sounds):
    calls = itertools.count()

    def preprocess(self, item, layout):
        return super().preprocess(replace(item, samples=item.samples / (1 + next(self.calls) % 7)), layout)


class DropsARow(SoundEncoder):
    def assemble(self, outputs, layout):
        return Features(rows=torch.cat(list(outputs))[1:])


class TooNarrow(SoundEncoder):
    def encode(self, pieces):
        return [rows[:, 1:] for rows in super().encode(pieces)]


class CentresTheBatch(SoundEncoder):
    def encode(self, pieces):
        outputs = super().encode(pieces)
        return [rows - torch.cat(outputs).mean() for rows in outputs]


class ReliesOnTheBackEnd(SoundEncoder):
    def __init__(self, spec, hidden_size, weights):
        super().__init__(spec, hidden_size, weights)
        self.scale = 1.5 if weights.kernels.name == "reference" else 1.0

    def encode(self, pieces):
        return [rows * self.scale for rows in super().encode(pieces)]


class DiscardsItsNorm(SoundEncoder):
    def __init__(self, spec, hidden_size, weights):
        super().__init__(spec, hidden_size, weights)
        norm = self.tower.norm
        self.tower.norm = lambda x: (norm(x), x)[1]


class StripsMarks(QwenAudioFormat):
    def render(self, request, template_source=None):
        return super().render(request, template_source).encode(errors="ignore").decode()


class Formats(QwenAudioFormat):
    def render(self, request, template_source=None):
        return super().render(request, template_source).format()


class LetsUsersEndTurns(QwenAudioFormat):
    typed_tokens = ("<|im_end|>",)


class MixesItsStep:
    def __init__(self, spec, weights):
        self.spec = spec
        self.logits = Linear(weights / spec.names.head, spec.hidden_size, spec.vocab_size, bias=False)

    def __call__(self, x, step):
        heads = x.view(len(x), self.spec.num_heads, -1)
        for layer in range(self.spec.num_layers):
            step.attend(layer, heads.clone(), heads.clone(), heads.clone())
        return x + x.mean(0)


def family_with(part, checkpoint):
    family = omnizoo_qwen2_audio.omnizoo_family(checkpoint)
    if issubclass(part, Sounds):
        return replace(family, modalities=[part(checkpoint, family.decoder.hidden_size)])
    if issubclass(part, SoundEncoder):
        (sounds,) = family.modalities
        sounds.encoder = partial(part, *sounds.encoder.args)
        return family
    if issubclass(part, QwenAudioFormat):
        return replace(family, prompt_format=part(checkpoint))
    return replace(family, decoder_module=partial(part, family.decoder), unused_tensors=("language_model.model.*",))


@pytest.fixture
def offer(tmp_path, monkeypatch):
    """Registers the package `broken`, whose family has this part in place of the right one."""

    def register(part=Sounds, imports="", helper=""):
        (tmp_path / "broken").mkdir()
        (tmp_path / "broken/__init__.py").write_text(SOURCE.format(imports=imports))
        (tmp_path / "broken/helper.py").write_text(helper)
        monkeypatch.syspath_prepend(tmp_path)
        module = importlib.import_module("broken")
        module.make_family = partial(family_with, part)
        register_plugin("broken", module)

    yield register
    register_plugin("broken", None)
    for name in ("broken", "broken.helper"):
        sys.modules.pop(name, None)


def failures():
    with pytest.raises(ContractError) as caught:
        check_plugin(PACK.model, plugin="broken", max_model_len=256)  # leaves out the long sound
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


@pytest.mark.parametrize(
    ("part", "failure"),
    [
        (MiscountsRarely, rf"layout: MiscountsRarely.replace, {SOUND}: it places 700 rows, but layout has 750"),
        (MisplacesRows, rf"layout: MisplacesRows.replace, {SOUND}: its positions .* \[3, 750\], not .* \[1, 750\]"),
        (ShrinksSilently, r"layout: ShrinksSilently.layout, on .*max_rows=\d+.*`warnings` does not say so"),
        (CrashesOnShortSounds, "layout: CrashesOnShortSounds.layout, on audio of 1 samples: ZeroDivisionError"),
        (ModestDummy, r"dummy: ModestDummy.dummy, on the limit {}: .* costs 1250, but one of \d+ samples costs 1500"),
        (HidesAnOption, rf"cache key: HiddenOptions.gain, {SOUND} with gain=0.25"),
        (ForgetsTheDecorator, "cache key: UndecoratedOptions.gain, on any request: it is not a field"),
        (StripsMarks, r"user text: StripsMarks.render, on a system message that holds '<\|audio_bos\|>"),
        (Formats, r"user text: Formats.render, on a system message that holds '{{ 6 \* 7 }}': .* interpreted"),
        (LetsUsersEndTurns, r"user text: LetsUsersEndTurns.typed_tokens, on a system message that holds '<\|im_end"),
        (GivesTwoPieces, rf"encoder: GivesTwoPieces.preprocess, {SOUND}: it gives 2 piece"),
        (DropsARow, rf"encoder: DropsARow.assemble, {SOUND}: .* 5 rows, but layout has 6"),
        (TooNarrow, rf"encoder: TooNarrow.assemble, {SOUND}: .*\[6, 95\].*\[6, 96\]"),
        (CentresTheBatch, rf"batch-mates: CentresTheBatch.encode, {SOUND}: piece 0 changes"),
        (ReliesOnTheBackEnd, rf"back ends: .* ReliesOnTheBackEnd.encode, {SOUND}: .* to the reference back end"),
        (DiscardsItsNorm, rf"tensors: DiscardsItsNorm.encode, {SOUND}.* on audio_tower.layer_norm.bias, \S+weight\. "),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_is_put_down_to_its_member_and_fails_no_other_check(offer, part, failure):
    offer(part)
    (found,) = failures()
    assert re.match(failure, found), found


def test_a_decoder_whose_tokens_meet_outside_attention_fails_chunking(offer):
    offer(MixesItsStep)
    failure = "chunking: Family.decoder_module, on a prompt of text alone: .* max_num_batched_tokens=13"
    assert re.match(failure, failures()[-1])


def test_state_between_requests_fails_the_caches(offer):
    offer(Drifts)
    assert re.match(f"caches: Drifts.preprocess or .*{SOUND}: .* with empty caches", failures()[0])


@pytest.mark.parametrize(
    ("line", "imported"),
    [
        ("from omnizoo.plugin.modality import Modality", "omnizoo.plugin.modality.Modality"),
        ("import omnizoo_qwen2_audio", "omnizoo_qwen2_audio"),
    ],
)
def test_the_command_finds_a_private_import_in_a_function_of_another_module(offer, capsys, line, imported):
    offer(imports="from . import helper", helper=f"def later():\n    {line}\n")
    assert main(["plugin", "check", str(PACK.model), "--plugin", "broken", "--language-model-only"]) == 1
    verdict, failure, *others = capsys.readouterr().out.splitlines()
    assert verdict.split() == ["imports", "FAILED"]
    assert re.match(rf"  broken.helper, on line 2 of .*helper.py: it imports {imported}\.", failure)
    assert not any("FAILED" in line for line in others)


def test_a_stored_tensor_that_nothing_reads_is_named(tmp_path):
    (file,) = PACK.copy(tmp_path).glob("model*.safetensors")
    save_file({name: t.clone() for name, t in load_file(file).items()} | {"audio_tower.gate": torch.ones(3)}, file)
    with pytest.raises(CheckpointError, match=r"unexpected: audio_tower\.gate"):
        check_plugin(tmp_path)


def test_an_approximate_dtype_is_refused():
    with pytest.raises(InputError, match="float32"):
        check_plugin(PACK.model, dtype="bfloat16")
