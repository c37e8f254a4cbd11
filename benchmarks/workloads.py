"""The workloads. Each runs once on one engine, and returns its figures."""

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


Figures = dict[Measure, float]


def small_images(inputs: Inputs, count: int, num_new_tokens: int) -> Call:
    return Call(
        prompts=[inputs.prompt(6, "<image>") for _ in range(count)],
        images=[inputs.image(512) for _ in range(count)],
        processor_options={"do_image_splitting": False},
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


def texts(inputs: Inputs, num_new_tokens: int) -> Call:
    prompts = [inputs.prompt(24) for _ in range(BATCH_SIZE)]
    return Call(prompts=prompts, num_prompt_tokens=32, num_new_tokens=num_new_tokens)


def warm_up(engine: EngineProcess, inputs: Inputs) -> None:
    engine.run(small_images(inputs, 1, num_new_tokens=4))
    engine.run(texts(inputs, num_new_tokens=2))


def one_image(engine: EngineProcess, inputs: Inputs) -> Figures:
    first = engine.run(small_images(inputs, 1, num_new_tokens=1))
    whole = engine.run(small_images(inputs, 1, num_new_tokens=64))
    return {
        Measure("W1 first token", "s"): first.seconds,
        Measure("W1 decode", "tokens/s"): (whole.answer_lengths[0] - 1) / (whole.end_time - whole.first_token_time),
    }


def many_images(engine: EngineProcess, inputs: Inputs) -> Figures:
    return {Measure("W2 16 images", "s"): engine.run(small_images(inputs, BATCH_SIZE, num_new_tokens=64)).seconds}


def large_image(engine: EngineProcess, inputs: Inputs) -> Figures:
    return {Measure("W3 large image", "s"): engine.run(question_about_large(inputs, inputs.image(1024))).seconds}


def second_question(engine: EngineProcess, inputs: Inputs) -> Figures:
    image = inputs.image(1024)
    engine.run(question_about_large(inputs, image))
    return {Measure("W4 second question", "s"): engine.run(question_about_large(inputs, image)).seconds}


def cold_start(engine: EngineProcess, inputs: Inputs) -> Figures:
    call = small_images(inputs, 1, num_new_tokens=1)
    with EngineProcess(engine.name, engine.model_folder) as fresh:
        timed = fresh.run(call)
    return {
        Measure("W5 cold start", "s"): timed.end_time - fresh.launch_time,
        Measure("W5 peak memory", "MiB"): timed.peak_bytes / 2**20,
    }


def many_texts(engine: EngineProcess, inputs: Inputs) -> Figures:
    timed = engine.run(texts(inputs, num_new_tokens=128))
    return {Measure("W6 16 texts", "tokens/s"): sum(timed.answer_lengths) / timed.seconds}


WORKLOADS: dict[str, Callable[[EngineProcess, Inputs], Figures]] = {
    "W1": one_image,
    "W2": many_images,
    "W3": large_image,
    "W4": second_question,
    "W5": cold_start,
    "W6": many_texts,
}
