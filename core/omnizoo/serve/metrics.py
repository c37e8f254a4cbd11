"""Prometheus metrics, under vLLM's names and labels."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from contextlib import aclosing

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from omnizoo.outputs import Metric, RequestOutput
from omnizoo.serve.request_log import Transcriptions
from omnizoo.sessions.session import Outputs

_LABELS = ("model_name", "engine")
_GAUGES = ("_running", "_waiting", "_perc", "_bytes")
_SECONDS = [scale * step for scale in (0.001, 0.01, 0.1, 1, 10, 100) for step in (1, 2.5, 5)] + [1000]
_TOKENS = [scale * step for scale in (1, 10, 100, 1000, 10_000, 100_000) for step in (1, 2, 5)]
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "inter_token_latency_seconds": "Between tokens; each request counts once, with its mean.",
    "request_prompt_tokens": "In a request's prompt, media included.",
    "request_generation_tokens": "In all of a request's answers.",
    "request_max_num_generation_tokens": "In a request's longest answer.",
}


class Metrics(Collector):
    def __init__(self, model_name: str, engine_number: int) -> None:
        self._labels = (model_name, str(engine_number))
        self._of_engine: Sequence[Metric] = ()
        self._registry = registry = CollectorRegistry()
        registry.register(self)
        self._answers = Counter(
            "vllm:request_success", "Answers, by how they ended.", [*_LABELS, "finished_reason"], registry=registry
        )
        self._audio_seconds = Counter(
            "omnizoo:transcribed_audio_seconds", "Of recordings, as far as they were heard.", _LABELS, registry=registry
        ).labels(*self._labels)
        self._histograms = {
            name: Histogram(
                f"vllm:{name}", text, _LABELS, registry=registry, buckets=_TOKENS if "_tokens" in name else _SECONDS
            ).labels(*self._labels)
            for name, text in _HISTOGRAMS.items()
        }

    async def counted(self, stream: Outputs, n: int) -> Outputs:
        """Passes on the outputs of a request for `n` answers."""
        lengths, num_running = [0] * n, n
        try:
            async with aclosing(stream):
                async for output in stream:
                    for answer in output.outputs:
                        lengths[answer.index] += len(answer.token_ids)
                        if answer.finish_reason:
                            self._answers.labels(*self._labels, answer.finish_reason).inc()
                            num_running -= 1
                    if output.finished:
                        self._observe(output, lengths)
                    yield output
        except (asyncio.CancelledError, GeneratorExit):
            self._answers.labels(*self._labels, "abort").inc(num_running)
            raise

    async def counted_transcription(self, growing: Transcriptions) -> Transcriptions:
        """A recording counts as one request, however many the engine ran for it."""
        arrival_time, seconds_done, is_finished = time.time(), 0.0, False
        try:
            async with aclosing(growing):
                async for heard in growing:
                    self._audio_seconds.inc(heard.seconds_done - seconds_done)
                    seconds_done, is_finished = heard.seconds_done, heard.finished
                    if is_finished:
                        self._answers.labels(*self._labels, "stop").inc()
                        self._histograms["e2e_request_latency_seconds"].observe(time.time() - arrival_time)
                        self._histograms["request_prompt_tokens"].observe(heard.num_prompt_tokens)
                        self._histograms["request_generation_tokens"].observe(heard.num_generated_tokens)
                    yield heard
        except (asyncio.CancelledError, GeneratorExit):
            self._answers.labels(*self._labels, "abort").inc(not is_finished)
            raise

    def _observe(self, last: RequestOutput, answer_lengths: Sequence[int]) -> None:
        times = last.metrics
        if not (times and times.first_scheduled_time and times.first_token_time and times.finished_time):
            return
        decoding, longest = times.finished_time - times.first_token_time, max(answer_lengths)
        values = {
            "time_to_first_token_seconds": times.first_token_time - times.arrival_time,
            "request_queue_time_seconds": times.first_scheduled_time - times.arrival_time,
            "request_prefill_time_seconds": times.first_token_time - times.first_scheduled_time,
            "request_decode_time_seconds": decoding,
            "e2e_request_latency_seconds": times.finished_time - times.arrival_time,
            "request_prompt_tokens": len(last.prompt_token_ids),
            "request_generation_tokens": sum(answer_lengths),
            "request_max_num_generation_tokens": longest,
        }
        if longest > 1:
            values["inter_token_latency_seconds"] = decoding / (longest - 1)
        for name, value in values.items():
            self._histograms[name].observe(value)

    def render(self, of_engine: Sequence[Metric]) -> bytes:
        self._of_engine = of_engine
        return generate_latest(self._registry)

    def collect(self) -> Iterator[CounterMetricFamily | GaugeMetricFamily]:
        for metric in self._of_engine:
            kind = GaugeMetricFamily if metric.name.endswith(_GAUGES) else CounterMetricFamily
            family = kind(metric.name, metric.name.partition(":")[2].replace("_", " "), labels=_LABELS)
            family.add_metric(self._labels, metric.value)
            yield family
