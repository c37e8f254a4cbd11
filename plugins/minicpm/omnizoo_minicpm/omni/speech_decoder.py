"""The speech decoder: a small Llama that reads text a little at a time and writes frames of four codes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import torch
from torch import Tensor

from omnizoo.layers import Linear, RMSNorm, StackedLinear, Weights
from omnizoo.plugin import Rotation, Window, require_values

MOST_FRAMES = 2050
ROUND = 25
"""The authors generate in calls of this many frames, and no call may end in its first `_LEAST_PER_ROUND`."""
_LEAST_PER_ROUND = 10
_LEAST_KEPT = 3
_PENALTY_FRAMES = 16
_TEMPERATURES = (0.1, 0.3, 0.1, 0.3)
_HEADER = 2
"""Slots before the text: the start token and the voice."""
_EPS = 1e-6


@dataclass(frozen=True, kw_only=True)
class SpeechConfig:
    """`tts_config`. The published one leaves nearly everything to these defaults."""

    llm_dim: int
    hidden_size: int = 768
    intermediate_size: int = 3072
    num_hidden_layers: int = 20
    num_attention_heads: int = 12
    num_audio_tokens: int = 626
    num_text_tokens: int = 21178
    audio_bos_token_id: int = 21132
    text_eos_token_id: int = 21133
    streaming_text_reserved_len: int = 300
    streaming_text_chunk_size: int = 10
    streaming_audio_chunk_size: int = 50
    top_p: float = 0.7
    top_k: int = 20
    repetition_penalty: float = 1.0

    @classmethod
    def read(cls, config: Mapping[str, Any]) -> Self:
        given = {"llm_dim": config["hidden_size"], **(config.get("tts_config") or {})}
        require_values(given, "tts_config", num_vq=len(_TEMPERATURES), num_spk_embs=1, use_mlp=True)
        return cls(**{field.name: given[field.name] for field in fields(cls) if field.name in given})

    def visible_text(self, frame: int) -> int:
        """How many text slots the step that writes this frame may see."""
        chunks = -(-(frame + 2) // self.streaming_audio_chunk_size)
        return min(chunks * self.streaming_text_chunk_size, self.streaming_text_reserved_len)


class _Layer:
    def __init__(self, weights: Weights, width: int, mlp_width: int) -> None:
        self.attention_norm = RMSNorm(weights / "input_layernorm", width, _EPS)
        self.qkv = StackedLinear(weights / "self_attn", width, dict.fromkeys(("q_proj", "k_proj", "v_proj"), width))
        self.output = Linear(weights / "self_attn.o_proj", width, width, bias=False)
        self.mlp_norm = RMSNorm(weights / "post_attention_layernorm", width, _EPS)
        self.gate_up = StackedLinear(weights / "mlp", width, dict.fromkeys(("gate_proj", "up_proj"), mlp_width))
        self.down = Linear(weights / "mlp.down_proj", mlp_width, width, bias=False)


class SpeechDecoder:
    def __init__(self, weights: Weights, config: SpeechConfig) -> None:
        self.config, self.kernels = config, weights.kernels
        width, codes, books = config.hidden_size, config.num_audio_tokens, range(len(_TEMPERATURES))
        self.head_size = width // config.num_attention_heads
        self._voice_in = Linear(weights / "projector.linear1", config.llm_dim, width)
        self._voice_out = Linear(weights / "projector.linear2", width, width)
        self._text = weights.matrix("emb_text.weight", config.num_text_tokens, width)
        self._codes = torch.stack([weights.tensor(f"emb_code.{book}.weight", codes, width) for book in books])
        self._layers = [
            _Layer(weights / "model.layers" / index, width, config.intermediate_size)
            for index in range(config.num_hidden_layers)
        ]
        self._norm = RMSNorm(weights / "model.norm", width, _EPS)
        heads = [weights / f"head_code.{book}.parametrizations.weight" for book in books]
        lengths = torch.cat([head.tensor("original0", codes, 1) for head in heads]).float()
        directions = torch.cat([head.tensor("original1", codes, width) for head in heads]).float()
        head = lengths * directions / directions.norm(dim=1, keepdim=True)
        self._head = self.kernels.pack(head.to("cpu", self.kernels.dtype))
        self._frequencies = 10000.0 ** -(torch.arange(0, self.head_size, 2) / self.head_size).to(self.kernels.device)

    def embed_voice(self, state: Tensor) -> Tensor:
        x = self._voice_out(self._voice_in(state[None], "relu"))
        return torch.nn.functional.normalize(x.float(), dim=1).to(x.dtype)

    def embed_text(self, token_ids: Sequence[int]) -> Tensor:
        return self.kernels.gather(self._text, torch.tensor(token_ids, device=self.kernels.device))

    def embed_frame(self, frame: Sequence[int]) -> Tensor:
        return self._codes[list(range(len(frame))), list(frame)].sum(dim=0, keepdim=True)

    def run(self, x: Tensor, slots: range, cache: Tensor, rows: slice, windows: Sequence[Window]) -> Tensor:
        """Feed `slots`. Their keys and values go into `rows` of the cache, and `windows` say which rows each sees."""
        kernels, heads = self.kernels, self.config.num_attention_heads
        angles = torch.tensor(slots, device=kernels.device)[:, None] * self._frequencies
        rotation = Rotation(cos=angles.cos(), sin=angles.sin())
        for layer, (keys, values) in zip(self._layers, cache, strict=True):
            qkv = layer.qkv(layer.attention_norm(x)).view(len(x), 3 * heads, self.head_size)
            kernels.rotate_(qkv[:, : 2 * heads], rotation)
            queries, keys[rows], values[rows] = qkv.split(heads, dim=1)
            x = layer.output(kernels.attention(queries, keys, values, windows), residual=x)
            x = layer.down(kernels.gated_activation(layer.gate_up(layer.mlp_norm(x)), "silu"), residual=x)
        return x

    def logits(self, x: Tensor) -> Tensor:
        """`[codebooks, codes]` on the CPU, for one row."""
        return self.kernels.linear(self._norm(x), self._head).float().cpu().view(len(_TEMPERATURES), -1)


class Segment:
    """The frames of one stretch of text that fits the decoder's slots.

    In the cache, text grows leftwards from the middle and audio rightwards, so whatever a token sees is one window.
    """

    def __init__(
        self, decoder: SpeechDecoder, header: Tensor, temperature: float | None, generator: torch.Generator
    ) -> None:
        self.frames: list[list[int]] = []
        self.is_finished = False
        self.num_read = 0
        """Text slots that a step has seen."""
        self._decoder, self._temperature, self._generator = decoder, temperature, generator
        self._config = config = decoder.config
        self._middle = _HEADER + config.streaming_text_reserved_len
        rows = self._middle + MOST_FRAMES
        self._cache = header.new_empty(config.num_hidden_layers, 2, rows, config.num_attention_heads, decoder.head_size)
        self._fill(header, 0)

    def step(self, token_ids: Sequence[int]) -> None:
        """Add a frame, or finish. `token_ids` is the text, at least as far as this step sees it."""
        decoder, config, middle, count = self._decoder, self._config, self._middle, len(self.frames)
        if new := token_ids[self.num_read : config.visible_text(count)]:
            self._fill(decoder.embed_text(new), _HEADER + self.num_read)
            self.num_read += len(new)
        x = decoder.embed_frame(self.frames[-1]) if count else decoder.embed_text([config.audio_bos_token_id])
        # Nobody sees the token that opens the audio, not even itself, so the first frame takes over its row.
        row, window = middle + max(count - 1, 0), Window(0, 1, middle - _HEADER - self.num_read, middle + count)
        x = decoder.run(x, range(middle + count, middle + count + 1), self._cache, slice(row, row + 1), [window])
        frame = self._choose(decoder.logits(x))
        ends = config.num_audio_tokens - 1 in frame
        self.frames += [] if ends else [frame]
        self.is_finished = ends or len(self.frames) == MOST_FRAMES

    def _fill(self, x: Tensor, first_slot: int) -> None:
        count, stop = len(x), self._middle - first_slot
        windows = [Window(index, index + 1, stop - count + index, self._middle) for index in range(count)]
        slots = range(first_slot, first_slot + count)[::-1]
        self._decoder.run(x.flip(0), slots, self._cache, slice(stop - count, stop), windows)

    def _choose(self, logits: Tensor) -> list[int]:
        if self._temperature is None:
            logits = logits / torch.tensor(_TEMPERATURES)[:, None]
        elif self._temperature:
            logits = logits / max(self._temperature, 1e-5)
        if self.frames:
            logits = self._filtered(logits)
        if len(self.frames) % ROUND < _LEAST_PER_ROUND:
            logits[:, -1] = -torch.inf
        if self._temperature == 0:
            return logits.argmax(dim=1).tolist()
        return torch.multinomial(logits.softmax(dim=1), 1, generator=self._generator)[:, 0].tolist()

    def _filtered(self, logits: Tensor) -> Tensor:
        config, recent = self._config, torch.tensor(self.frames[-_PENALTY_FRAMES:]).T
        penalties = config.repetition_penalty ** torch.zeros_like(logits).scatter_add_(
            1, recent, torch.ones(recent.shape)
        )
        logits = torch.where(logits > 0, logits / penalties, logits * penalties)
        ranked, order = logits.sort(dim=1, descending=True)
        shares = ranked.softmax(dim=1)
        dropped = shares.cumsum(dim=1) - shares >= config.top_p
        dropped[:, config.top_k :] = True
        dropped[:, :_LEAST_KEPT] = False
        return logits.scatter(1, order, ranked.masked_fill(dropped, -torch.inf))
