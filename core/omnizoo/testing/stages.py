"""One case on the plugin's side, held to the reference's trace at each stage."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from omnizoo.frontend import Frontend
from omnizoo.model.device import made_current
from omnizoo.plugin import Piece
from omnizoo.prompt.items import MediaItem
from omnizoo.sampling_params import SamplingParams
from omnizoo.testing.sketches import row_gaps, sketch
from omnizoo.testing.traces import Case, Trace


class _Tolerances(NamedTuple):
    rows: float
    """As a share of a row's size."""
    logprobs: float


# One GELU for the other moves a row by about 1e-4, which only a small model's rounding stays well below.
_TINY, _LARGE = _Tolerances(rows=2e-5, logprobs=1e-4), _Tolerances(rows=2e-3, logprobs=2e-3)
_MOST_TINY_LAYERS, _MOST_TINY_WIDTH = 12, 512
_GROWTH = 4
"""By how much a stage may enlarge the difference that it is handed."""
_PIXEL_TOLERANCE = 1e-3  # one level in 255 is at least four times this
_WHOLE_ROW_TOLERANCE = 1e-4  # of the largest feature
_SLIGHT = 2e-3
_SLIGHT_CAUSES = ", and for so slight a difference first at its norms' epsilon and its kind of GELU"


class Difference(Exception):
    def __init__(self, stage: str, problem: str, suspect: str) -> None:
        super().__init__(problem)
        self.stage, self.suspect = stage, suspect


class Comparison:
    def __init__(self, front: Frontend, case: Case, expected: Trace, *, is_strict: bool = True) -> None:
        self._front, self._given, self._expected = front, case.prompt_input(), expected
        self._prompt, self._spec = front.builder.build(self._given), front.config.family.decoder
        is_tiny = self._spec.num_layers <= _MOST_TINY_LAYERS and self._spec.hidden_size <= _MOST_TINY_WIDTH
        self._allowed = _TINY if is_strict and is_tiny and expected.embedding_sketch is not None else _LARGE
        self.largest_gaps: dict[str, float] = {}

    def agreeing_stages(self) -> Iterator[str]:
        """Those that can be compared, in order. Raises `Difference` at the first that does not agree."""
        self._token_ids()
        yield "token ids"
        pieces = {item: _pieces(item) for item in dict.fromkeys(span.item for span in self._prompt.spans)}
        self._pixels(pieces)
        if "pixels" in self.largest_gaps:
            yield "pixels"
        for item, group in pieces.items():
            self._features(item, group)
        if pieces:
            yield "features"
        if self._expected.positions is not None:
            self._positions(self._expected.positions)
            yield "positions"
        if self._expected.stream_sketches is not None:
            self._layers(self._expected.stream_sketches)
        self._logits()
        yield "logits"

    def _token_ids(self) -> None:
        ours, theirs = self._prompt.token_ids, self._expected.token_ids.tolist()
        if ours == theirs:
            return
        start = next((i for i, (a, b) in enumerate(zip(ours, theirs, strict=False)) if a != b), None)
        start = min(len(ours), len(theirs)) if start is None else start
        our_next, their_next = ([self._name(token) for token in ids[start : start + 4]] for ids in (ours, theirs))
        problem = (
            f"from token {start} the plugin has {our_next} and the reference {their_next}, "
            f"of {len(ours)} and {len(theirs)} tokens"
        )
        raise Difference("token ids", problem, "the prompt format, layout() and replace()")

    def _pixels(self, pieces: Mapping[MediaItem, Sequence[Piece]]) -> None:
        for kind, theirs in self._expected.values.items():
            ours = [piece.values for item, group in pieces.items() if item.modality.kind == kind for piece in group]
            gaps = theirs.gaps(ours) if ours else None
            if gaps is not None and (off := self._off("pixels", gaps, _PIXEL_TOLERANCE)):
                raise Difference("pixels", off, "preprocess()")

    def _features(self, item: MediaItem, pieces: Sequence[Piece]) -> None:
        kernels, encoder = self._front.model.kernels, self._front.model.base.encoders[item.modality.kind]
        with made_current(kernels.device), torch.inference_mode():
            moved = [replace(piece, values=piece.values.to(kernels.device, kernels.dtype)) for piece in pieces]
            rows = encoder.assemble(encoder.encode(moved), item.layout).rows.float().cpu()
        tokens = [token for span in self._prompt.spans if span.item is item for token in range(span.start, span.stop)]
        whole, sketched = self._expected.embeddings, self._expected.embedding_sketch
        shape = [len(tokens), self._spec.hidden_size if whole is None else whole.shape[1]]
        ours = rows[: shape[0], : shape[1]]  # further columns join at later layers, and show there
        if list(ours.shape) != shape:
            problem = f"{item.label} has the shape {list(rows.shape)}, and in the reference {shape}"
            raise Difference("features", problem, "the encoder")
        if sketched is not None:
            gaps = row_gaps(sketch(ours), sketched[tokens])
            allowed = self._allowed.rows + self.largest_gaps.get("pixels", 0)
        else:
            assert whole is not None
            gaps, allowed = (ours - whole[tokens]).abs().amax(1) / whole[tokens].abs().max(), _WHOLE_ROW_TOLERANCE
        if off := self._off("features", gaps, allowed, "rows"):
            problem = f"in {item.label}, from row {_first(gaps, allowed)} on, {off}"
            raise Difference("features", problem, "the encoder" + _SLIGHT_CAUSES * bool(gaps.max() < _SLIGHT))

    def _positions(self, theirs: Tensor) -> None:
        ours = torch.from_numpy(self._prompt.positions)
        suspect = "the positions of the Rows from replace(), and the axes of the Rotary"
        if ours.shape[1] != theirs.shape[1] and 1 not in (ours.shape[1], theirs.shape[1]):
            problem = f"the plugin has {ours.shape[1]} axes and the reference {theirs.shape[1]}"
            raise Difference("positions", problem, suspect)
        for token in (ours != theirs).any(1).nonzero().flatten().tolist():
            problem = f"token {token} is at {ours[token].tolist()}, and in the reference at {theirs[token].tolist()}"
            raise Difference("positions", problem, suspect)

    def _layers(self, theirs: Tensor) -> None:
        config = self._front.config
        if config.family.decoder_module or config.args.tensor_parallel_size > 1:
            return
        if len(theirs) - 1 != self._spec.num_layers:
            problem = f"the plugin has {self._spec.num_layers} layers and the reference {len(theirs) - 1}"
            raise Difference("logits", problem, "the DecoderSpec")
        for layer, gaps in enumerate(row_gaps(self._stream_sketches(), theirs), -1):
            allowed = self._allowed.rows + self._inherited()
            off = self._off("layers", gaps, allowed, "rows")
            # A softmax or a norm may enlarge the rounding of a few rows further.
            if off and not (gaps.median() <= allowed and gaps.max() <= _GROWTH * allowed):
                token = _first(gaps, allowed)
                where = f"layer {layer}" if layer >= 0 else "the embedding"
                name = self._name(self._prompt.token_ids[token])
                problem = f"it begins in {where}, at token {token} ({name!r}), where {off}"
                suspect = "that layer in the DecoderSpec" + _SLIGHT_CAUSES * bool(gaps.max() < _SLIGHT)
                raise Difference("logits", problem, suspect if layer >= 0 else "DecoderSpec.embedding_scale")

    def _stream_sketches(self) -> Tensor:
        """As a `Trace` has them. The prompt may be fed in several steps."""
        steps: list[dict[str, Tensor]] = []

        def observe(prefix: str, x: Tensor) -> None:
            if not steps or (not prefix and len(steps[-1]) > 1):
                steps.append({})
            steps[-1][prefix] = sketch(x[:, : self._spec.hidden_size])

        self._front.reset_prefix_cache().result()
        self._front.model.decoder.observer = observe
        try:
            self._front.run(self._given, SamplingParams(temperature=0, max_tokens=1))
        finally:
            self._front.model.decoder.observer = None
        self._front.reset_prefix_cache().result()  # so that the logits come from the usual, perhaps fused, step
        return torch.cat([torch.stack(list(step.values())) for step in steps], 1)

    def _logits(self) -> None:
        expected = self._expected
        allowed = min(self._allowed.logprobs + _GROWTH * self._inherited(), _LARGE.logprobs)
        params = SamplingParams(temperature=0, max_tokens=len(expected.top_ids), ignore_eos=True, logprobs=-1)
        (completion,) = self._front.run(self._given, params).outputs
        for step, logprobs in enumerate(completion.logprobs or ()):
            ids = expected.top_ids[step].tolist()
            ours = torch.tensor([logprobs[token].logprob if token in logprobs else -torch.inf for token in ids])
            if off := self._off("logits", (ours - expected.top_logprobs[step]).abs(), allowed):
                layers_agree = "layers" in self.largest_gaps and not step
                suspect = "the final norm, the head, logit_scale and logit_soft_cap" if layers_agree else "the decoder"
                raise Difference("logits", f"in the logprobs of the answer's token {step}, {off}", suspect)
            if completion.token_ids[step] != ids[0]:  # a near tie, after which the two continue different texts
                break

    def _inherited(self) -> float:
        return _GROWTH * max(self.largest_gaps.get(name, 0) for name in ("features", "layers"))

    def _off(self, name: str, gaps: Tensor, allowed: float, what: str = "values") -> str | None:
        """Notes the largest gap, and says by how much they are too large, if any is."""
        self.largest_gaps[name] = max(self.largest_gaps.get(name, 0), float(gaps.max()))
        if count := int((~(gaps <= allowed)).sum()):  # NaN counts too
            return f"{count} of {gaps.numel()} {what} are off, by up to {gaps.max():.2g} where {allowed:.2g} is allowed"
        return None

    def _name(self, token: int) -> str | int:
        return self._front.builder.tokenizer.backend.id_to_token(token) or token


def _pieces(item: MediaItem) -> list[Piece]:
    assert item.source is not None
    return list(item.modality.preprocess(item.source.load(), item.layout))


def _first(gaps: Tensor, allowed: float) -> int:
    return int((~(gaps <= allowed)).nonzero()[0])
