"""The real-time factor of MiniCPM-o's streamed speech, at the published sizes with dummy weights.

Run with `python -m benchmarks.speech`. The language model is shrunk to one layer and is done before the clock starts.
"""

import argparse
import asyncio
import time
from contextlib import aclosing

from omnizoo import AsyncLLM, SamplingParams
from omnizoo.sampling_params import RequestOutputKind

_SIZES = {"num_hidden_layers": 1, "init_vision": False, "init_audio": False}
_DECODER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 20, "num_attention_heads": 12}


async def measure(llm: AsyncLLM, seconds: float) -> None:
    word = llm.get_tokenizer().encode(" the", add_special_tokens=False)
    params = SamplingParams(max_tokens=40, seed=0, allowed_token_ids=word, output_kind=RequestOutputKind.DELTA)
    stream = llm.chat([{"role": "user", "content": "Hello"}], params, modalities=["text", "audio"])
    num_tokens, heard, start = 0, 0.0, None
    async with aclosing(stream) as outputs:
        async for output in outputs:
            answer = output.outputs[0]
            num_tokens += len(answer.token_ids)
            if answer.audio and start:
                heard += len(answer.audio.samples) / answer.audio.sample_rate
            elif answer.audio and num_tokens == params.max_tokens:
                start = time.perf_counter(), time.process_time()
            if heard >= seconds:
                break
    assert start is not None
    wall, cpu = time.perf_counter() - start[0], time.process_time() - start[1]
    print(f"{heard:.1f} s of audio. Real-time factor: {wall / heard:.2f} by the clock, {cpu / heard:.2f} by CPU time.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openbmb/MiniCPM-o-2_6", help="Only its configs and tokenizers are read.")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--dtype", default="auto")
    arguments = parser.parse_args()
    overrides = {**_SIZES, "tts_config": _DECODER}
    llm = AsyncLLM(arguments.model, load_format="dummy", dtype=arguments.dtype, hf_overrides=overrides)
    try:
        asyncio.run(measure(llm, arguments.seconds))
    finally:
        llm.shutdown()


if __name__ == "__main__":
    main()
