"""The parts of the memory plan that an engine can start without, and that shrink when memory is short."""

from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Self

from omnizoo.engine_args import EngineArgs
from omnizoo.layers import Weights
from omnizoo.media.decoders.worker import NUM_PROCESSES
from omnizoo.model.loading.blueprint import Blueprint
from omnizoo.model.loading.store import MetaWeights
from omnizoo.types import CheckpointError, Kind

MIB = 1 << 20
MEDIA_BYTES = 640 * MIB
"""Takes a photo of 64 megapixels."""
REQUEST_BYTES = 296 * MIB
"""Takes two of the server's largest bodies, and the parsing of one."""

# Resident memory beyond that of a Python which has imported torch, as measured on Linux.
_PROGRAM_BYTES = 96 * MIB
_TOKEN_BYTES = 1024
_WORKER_BYTES = 56 * MIB
_LIBROSA_BYTES = 136 * MIB
_RANK_BYTES = 320 * MIB
# On a GPU.
_CUBLAS_BYTES = 32 * MIB  # a workspace, of which start-up, the engine's thread and capture each have one
_GRAPHED_LAYER_BYTES = 16 * MIB  # its launches in up to 128 graphs


@dataclass(frozen=True, kw_only=True)
class Reserves:
    runtime: int = 0
    speech: int = 0
    adapters: int = 0
    requests: int = 0
    media: int = 0
    """Beyond the costliest item."""

    @property
    def total(self) -> int:
        return sum(astuple(self))

    def within(self, room: int) -> Self:
        """What is taken anyway comes first, and speech is whole or absent. The others shrink alike."""
        runtime = min(self.runtime, room)
        speech = self.speech if runtime + self.speech <= room else 0
        rest = self.adapters + self.requests + self.media
        given = min(rest, room - runtime - speech)
        shares = {name: getattr(self, name) * given // max(rest, 1) for name in ("adapters", "requests", "media")}
        return replace(self, runtime=runtime, speech=speech, **shares)


def runtime_bytes(args: EngineArgs, blueprint: Blueprint, kinds: list[Kind]) -> int:
    """Libraries, the tokenizer, and the other processes."""
    workers = NUM_PROCESSES * _WORKER_BYTES * bool(kinds) + _RANK_BYTES * (args.tensor_parallel_size - 1)
    tokenizer = _TOKEN_BYTES * blueprint.family.decoder.vocab_size
    return _PROGRAM_BYTES + tokenizer + _LIBROSA_BYTES * ("audio" in kinds) + workers


def driver_bytes(args: EngineArgs, blueprint: Blueprint) -> int:
    """What a GPU holds beside tensors."""
    graphs = _CUBLAS_BYTES + _GRAPHED_LAYER_BYTES * blueprint.family.decoder.num_layers
    return 2 * _CUBLAS_BYTES + (0 if args.enforce_eager else graphs)


def speech_bytes(blueprint: Blueprint, value_bytes: int) -> int:
    """Found by building it on zeros. Further files count at the sizes that dummy weights would have, in float32."""
    main, further, speech = MetaWeights({}), MetaWeights({}), blueprint.family.speech
    if speech and speech.layers:
        with suppress(CheckpointError):  # the first request for audio will say so
            speech.layers(Weights(main), lambda _: (Weights(further), {}))
    return main.num_values * value_bytes + further.num_values * 4
