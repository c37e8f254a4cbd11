"""The checks that run an encoder, on a few small items."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from omnizoo.kernels import Kernels
from omnizoo.plugin import AnyModality, Encoder, Layout, Piece
from omnizoo.testing.samples import Sample
from omnizoo.testing.subject import Subject
from omnizoo.testing.violation import Violation, blame, member_of

_TOLERANCE = 1e-3
"""As a share of the largest value. Products of other shapes sum in another order."""


def check_encoder(subject: Subject, modality: AnyModality) -> None:
    front = subject.engine()
    encoder = front.model.base.encoders[modality.kind]
    for index, (sample, layout) in enumerate(subject.small_samples(modality).items()):
        rows, member = rows_of(sample, layout, encoder, front.model.kernels), member_of(encoder, "assemble")
        if len(rows) != layout.num_rows:
            problem = f"with encode, it gives {len(rows)} rows, but layout has {layout.num_rows}."
            raise Violation(member, sample, problem)
        if not rows.isfinite().all():
            raise Violation(member_of(encoder, "encode"), sample, "its rows hold NaN or infinity.")
        if index == 0:  # the engine knows how wide this decoder's rows are
            with blame(member, sample):
                front.encode({modality.kind: [sample.media()]}, sample.changes)


@torch.inference_mode()
def check_batch_mates(subject: Subject, modality: AnyModality) -> None:
    model = subject.engine().model
    encoders, encoder = model.base.encoders, model.base.encoders[modality.kind]
    samples = subject.small_samples(modality)
    for other in subject.modalities:
        if other is not modality and encoders[other.kind] is encoder:
            samples.update([next(iter(subject.small_samples(other).items()))])
    batch = [
        (sample, index, piece)
        for sample, layout in samples.items()
        for index, piece in enumerate(_pieces(sample, layout, model.kernels)[:3])
    ]
    together = _encode(encoder, [piece for *_, piece in batch], "a batch of " + ", ".join(map(str, samples)))
    for (sample, index, piece), output in zip(batch, together, strict=True):
        (alone,) = _encode(encoder, [piece], sample)
        if alone.shape != output.shape:
            problem = f"has the shape {list(alone.shape)} alone, and {list(output.shape)}"
        elif (gap := (alone - output).abs().max()) > _TOLERANCE * alone.abs().max():
            problem = f"changes by {gap:.2g}"
        else:
            continue
        raise Violation(member_of(encoder, "encode"), sample, f"piece {index} {problem} in a batch of {len(batch)}.")


@torch.inference_mode()
def rows_of(sample: Sample, layout: Layout, encoder: Encoder, kernels: Kernels) -> Tensor:
    outputs = _encode(encoder, _pieces(sample, layout, kernels), sample)
    with blame(member_of(encoder, "assemble"), sample):
        return encoder.assemble(outputs, layout).rows


def _pieces(sample: Sample, layout: Layout, kernels: Kernels) -> list[Piece]:
    member = member_of(sample.modality, "preprocess")
    with blame(member, sample):
        made = sample.modality.preprocess(sample.media(), layout)
        pieces = [replace(piece, values=piece.values.to(kernels.device, kernels.dtype)) for piece in made]
    if len(pieces) != len(layout.piece_costs):
        raise Violation(member, sample, f"it gives {len(pieces)} piece(s), but layout lists {len(layout.piece_costs)}.")
    return pieces


def _encode(encoder: Encoder, pieces: Sequence[Piece], given: object) -> list[Tensor]:
    member = member_of(encoder, "encode")
    with blame(member, given):
        # An encoder may overwrite its input, and these pieces are encoded again.
        outputs = list(encoder.encode([replace(piece, values=piece.values.clone()) for piece in pieces]))
    if len(outputs) != len(pieces):
        raise Violation(member, given, f"it gives {len(outputs)} output(s) for {len(pieces)} piece(s).")
    return outputs
