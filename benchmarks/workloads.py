"""The workloads W1 to W6. Each runs once on one engine, and returns its figures."""

from collections.abc import Callable
from dataclasses import dataclass

from benchmarks.calls import Call
from benchmarks.inputs import Inputs
from benchmarks.process import EngineProcess

BATCH_SIZE = 16


@dataclass(frozen=True)
class Measure:
    label: str
    unit: str

    @property
    def more_is_better(self) -> bool:
        return self.unit.endswith("/s")


FIRST_TOKEN, DECODE, MANY_IMAGES, LARGE_IMAGE, SECOND_QUESTION, COLD_START, PEAK_MEMORY, MANY_TEXTS = MEASURES = (
    Measure("W1 first token", "s"),
    Measure("W1 decode", "tokens/s"),
    Measure("W2 16 images", "s"),
    Measure("W3 large image", "s"),
    Measure("W4 second question", "s"),
    Measure("W5 cold start", "s"),
    Measure("W5 peak memory", "MiB"),
    Measure("W6 16 texts", "tokens/s"),
)
PDF_PAGES, SCANNED_PAGES = Measure("W7 pages as PDF", "s"), Measure("W7 pages as scans", "s")
MEASURES += (PDF_PAGES, SCANNED_PAGES)

Figures = dict[Measure, float]


def small_images(inputs: Inputs, count: int, num_new_tokens: int) -> Call:
    return Call(
        prompts=[inputs.prompt(6, "<image>") for _ in range(count)],
        images=[inputs.image(512) for _ in range(count)],
        processor_options={"do_image_splitting": False, "size": {"longest_edge": 1024}},
        num_prompt_tokens=81,
        num_new_tokens=num_new_tokens,
    )


def question_about_large(inputs: Inputs, image: str) -> Call:
    return Call(
        prompts=[inputs.prompt(6, "<image>")],
        images=[image],
        processor_options={"size": {"longest_edge": 1024}},
        num_prompt_tokens=347,
        num_new_tokens=1,
    )


def texts(inputs: Inputs, count: int, num_new_tokens: int) -> Call:
    prompts = [inputs.prompt(24) for _ in range(count)]
    return Call(prompts=prompts, num_prompt_tokens=32, num_new_tokens=num_new_tokens)


def warm_up(engine: EngineProcess, inputs: Inputs) -> None:
    """Follows `cold_start`, which has already run the tower."""
    engine.run(texts(inputs, 1, num_new_tokens=4))
    engine.run(texts(inputs, BATCH_SIZE, num_new_tokens=3))


def wake(engine: EngineProcess, inputs: Inputs) -> None:
    """While the others worked, the system may have dropped its mapped weights and code from memory."""
    engine.run(texts(inputs, 1, num_new_tokens=2))


def one_image(engine: EngineProcess, inputs: Inputs) -> Figures:
    first = engine.run(small_images(inputs, 1, num_new_tokens=1))
    whole = engine.run(small_images(inputs, 1, num_new_tokens=64))
    return {
        FIRST_TOKEN: first.seconds,
        DECODE: (whole.answer_lengths[0] - 1) / (whole.end_time - whole.first_token_time),
    }


def many_images(engine: EngineProcess, inputs: Inputs) -> Figures:
    return {MANY_IMAGES: engine.run(small_images(inputs, BATCH_SIZE, num_new_tokens=64)).seconds}


def large_image_twice(engine: EngineProcess, inputs: Inputs) -> Figures:
    image = inputs.image(1024)
    return {kind: engine.run(question_about_large(inputs, image)).seconds for kind in (LARGE_IMAGE, SECOND_QUESTION)}


def first_call(inputs: Inputs) -> Call:
    return small_images(inputs, 1, num_new_tokens=1)


def cold_start(fresh: EngineProcess, call: Call) -> Figures:
    timed = fresh.run(call)
    return {COLD_START: timed.end_time - fresh.launch_time, PEAK_MEMORY: timed.peak_bytes / 2**20}


def another_start(engine: EngineProcess, inputs: Inputs) -> Figures:
    call = first_call(inputs)
    with EngineProcess(engine.entrant) as fresh:
        return cold_start(fresh, call)


def many_texts(engine: EngineProcess, inputs: Inputs) -> Figures:
    timed = engine.run(texts(inputs, BATCH_SIZE, num_new_tokens=128))
    return {MANY_TEXTS: sum(timed.answer_lengths) / timed.seconds}


WORKLOADS: dict[str, Callable[[EngineProcess, Inputs], Figures]] = {
    "W1": one_image,
    "W2": many_images,
    "W3": large_image_twice,  # and W4
    "W5": another_start,
    "W6": many_texts,
}
