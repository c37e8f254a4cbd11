"""Ask Qwen2-Audio about one or more sounds: python examples/qwen2_audio.py [MODEL] --audio speech.flac"""

import argparse
from pathlib import Path

import numpy as np

from omnizoo import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", default="Qwen/Qwen2-Audio-7B-Instruct")
parser.add_argument("--audio", type=Path, action="append", help="a sound file; without one, a tone is played")
parser.add_argument("--prompt", default="What do you hear?")
args = parser.parse_args()

rate = 16000
tone = 0.5 * np.sin(2 * np.pi * 440 * np.arange(2 * rate) / rate)
sounds = [{"type": "audio", "audio": sound} for sound in args.audio or [(tone, rate)]]
messages = [{"role": "user", "content": [*sounds, {"type": "text", "text": args.prompt}]}]

output = LLM(args.model).chat(messages, SamplingParams(temperature=0, max_tokens=64))[0]
for warning in output.warnings:  # such as a sound cut at 30 seconds
    print("Warning:", warning)
print(output.outputs[0].text)
