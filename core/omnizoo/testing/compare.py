"""Holding a plugin to a reference, stage by stage, so that a fault is named where it begins."""

import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from omnizoo.engine_args import EngineArgs
from omnizoo.frontend import Frontend
from omnizoo.model.device import made_current
from omnizoo.plugin import Piece
from omnizoo.prompt.items import MediaItem
from omnizoo.sampling_params import SamplingParams
from omnizoo.testing.contract import ContractError
from omnizoo.testing.packs import read_pack
from omnizoo.testing.traces import Case, Trace

_PIXEL_TOLERANCE = 1e-3  # one level in 255 is at least four times this
_FEATURE_TOLERANCE = 1e-4  # of the largest feature
_LOGPROB_TOLERANCE = 2e-3
_SUSPECTS = {
    "token ids": "the prompt format, layout() and replace()",
    "pixels": "preprocess()",
    "features": "the encoder",
    "positions": "the positions of the Rows from replace(), and the axes of the Rotary",
    "logits": "the DecoderSpec",
}


def compare_with_transformers(
    model_folder: str | os.PathLike[str],
    messages_or_prompt: Any,
    *,
    mm_processor_kwargs: Mapping[str, Any] | None = None,
    processor: Any = None,
    **engine_options: Any,
) -> str:
    """Run one request through transformers and through the plugin, and say what agrees.

    Raises `ContractError` for the first stage that differs. `processor` stands in for the checkpoint's own.
    """
    from omnizoo.testing.transformers_trace import Reference

    reference = Reference(model_folder, processor)
    case = reference.case(messages_or_prompt, mm_processor_kwargs)
    return _compare(reference.folder, [(case, reference.trace(case))], engine_options)


def compare_with_pack(pack_folder: str | os.PathLike[str], **engine_options: Any) -> str:
    """Like `compare_with_transformers`, for each case that `record_pack` recorded."""
    folder = Path(pack_folder).expanduser()
    return _compare(folder / "model", read_pack(folder), engine_options)


def _compare(model: Path, cases: Sequence[tuple[Case, Trace]], engine_options: Mapping[str, Any]) -> str:
    lines = []
    with Frontend(EngineArgs(str(model), **{"dtype": "float32", "max_logprobs": -1, **engine_options})) as front:
        for number, (case, expected) in enumerate(cases):
            label = f"Case {number}"
            agreed: list[str] = []
            for stage, difference in _Comparison(front, case, expected).stages():
                if difference:
                    before = f" Before that, these agree: {', '.join(agreed)}." if agreed else ""
                    raise ContractError(
                        f"{label} first differs in its {stage}: {difference}.{before} Look at {_SUSPECTS[stage]}."
                    )
                agreed.append(stage)
            left_out = [stage for stage in _SUSPECTS if stage not in agreed]
            lines.append(f"{label} agrees in {', '.join(agreed)}.")
            lines[-1] += f" Not compared: {', '.join(left_out)}." if left_out else ""
    return "\n".join(lines)


class _Comparison:
    """One case on the plugin's side. A stage runs only once those before it agree."""

    def __init__(self, front: Frontend, case: Case, expected: Trace) -> None:
        self._front, self._given, self._expected = front, case.prompt_input(), expected
        self._prompt = front.builder.build(self._given)

    def stages(self) -> Iterator[tuple[str, str | None]]:
        """Each stage that can be compared, with how it differs, if it does."""
        yield "token ids", self._token_ids()
        pieces = {item: _pieces(item) for item in dict.fromkeys(span.item for span in self._prompt.spans)}
        pairs = []
        for kind, theirs in (("image", self._expected.image_values), ("audio", self._expected.audio_values)):
            ours = [piece.values for item, group in pieces.items() if item.modality.kind == kind for piece in group]
            if ours and theirs is not None and (pair := _lined_up(ours, theirs.float())):
                pairs.append(pair)
        if pairs:
            our_values, their_values = (torch.cat(side) for side in zip(*pairs, strict=True))
            yield "pixels", _difference(our_values, their_values, _PIXEL_TOLERANCE)
        if pieces:
            yield "features", self._features(pieces)
        if self._expected.positions is not None:
            yield "positions", self._positions(self._expected.positions)
        yield "logits", self._logits()

    def _token_ids(self) -> str | None:
        ours, theirs = self._prompt.token_ids, self._expected.token_ids.tolist()
        if ours == theirs:
            return None
        start = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
        start = min(len(ours), len(theirs)) if start is None else start
        name = self._front.builder.tokenizer.backend.id_to_token
        our_next, their_next = ([name(token) or token for token in ids[start : start + 4]] for ids in (ours, theirs))
        return (
            f"from token {start} the plugin has {our_next} and the reference {their_next}, "
            f"of {len(ours)} and {len(theirs)} tokens"
        )

    def _features(self, pieces: Mapping[MediaItem, Sequence[Piece]]) -> str | None:
        kernels = self._front.model.kernels
        for item, group in pieces.items():
            encoder = self._front.model.base.encoders[item.modality.kind]
            with made_current(kernels.device), torch.inference_mode():
                moved = [replace(piece, values=piece.values.to(kernels.device, kernels.dtype)) for piece in group]
                rows = encoder.assemble(encoder.encode(moved), item.layout).rows.float().cpu()
            spans = [span for span in self._prompt.spans if span.item is item]
            theirs = torch.cat([self._expected.embeddings[span.start : span.stop] for span in spans])
            # Further columns join at later layers, and show in the logits.
            ours = rows[: len(theirs), : theirs.shape[1]]
            if ours.shape != theirs.shape:
                return f"{item.label} has the shape {list(rows.shape)}, and in the reference {list(theirs.shape)}"
            if difference := _difference(ours, theirs, _FEATURE_TOLERANCE * float(theirs.abs().max())):
                return f"in {item.label}, {difference}"
        return None

    def _positions(self, theirs: Tensor) -> str | None:
        ours = torch.from_numpy(self._prompt.positions)
        if ours.shape[1] != theirs.shape[1] and 1 not in (ours.shape[1], theirs.shape[1]):
            return f"the plugin has {ours.shape[1]} axes and the reference {theirs.shape[1]}"
        for token in (ours != theirs).any(1).nonzero().flatten().tolist():
            return f"token {token} is at {ours[token].tolist()}, and in the reference at {theirs[token].tolist()}"
        return None

    def _logits(self) -> str | None:
        expected = self._expected
        params = SamplingParams(temperature=0, max_tokens=len(expected.top_ids), ignore_eos=True, logprobs=-1)
        (completion,) = self._front.run(self._given, params).outputs
        for step, logprobs in enumerate(completion.logprobs or ()):
            ids = expected.top_ids[step].tolist()
            ours = torch.tensor([logprobs[token].logprob if token in logprobs else -torch.inf for token in ids])
            if difference := _difference(ours, expected.top_logprobs[step], _LOGPROB_TOLERANCE):
                return f"in the logprobs of the answer's token {step}, {difference}"
            if completion.token_ids[step] != ids[0]:  # a near tie, after which the two continue different texts
                break
        return None


def _pieces(item: MediaItem) -> list[Piece]:
    assert item.source is not None
    return list(item.modality.preprocess(item.source.load(), item.layout))


def _lined_up(pieces: Sequence[Tensor], theirs: Tensor) -> tuple[Tensor, Tensor] | None:
    """Both sides' values, flat. None where their numbers cannot be matched, as when one side pads."""
    ours = torch.cat([piece.flatten() for piece in pieces]).float()
    if ours.numel() == theirs.numel() and all(piece.shape[-2:] == theirs.shape[-2:] for piece in pieces):
        return ours, theirs.flatten()
    # Cut into patches in another way, perhaps with each picture repeated: only the order is unknown.
    repeats, rest = divmod(theirs.numel(), ours.numel())
    if rest or repeats > 2:
        return None
    return ours.sort().values.repeat_interleave(repeats), theirs.flatten().sort().values


def _difference(ours: Tensor, theirs: Tensor, tolerance: float) -> str | None:
    gaps = (ours - theirs).abs()
    if count := int((~(gaps <= tolerance)).sum()):  # NaN counts too
        return f"{count} of {gaps.numel()} values are off, by up to {gaps.max():.2g} where {tolerance:.2g} is allowed"
    return None
