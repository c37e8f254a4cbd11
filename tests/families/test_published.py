"""The published checkpoints, for whoever can download them: OMNIZOO_TEST_PUBLISHED=Qwen2-VL-2B, or =all."""

import os

import numpy as np
import pytest
from PIL import Image, ImageDraw

from omnizoo import LLM, SamplingParams

SEEING = [
    "Qwen/Qwen2-VL-2B-Instruct",
    "Qwen/Qwen2.5-VL-3B-Instruct",
    "Qwen/Qwen3-VL-2B-Instruct",
    "Qwen/Qwen3-VL-30B-A3B-Instruct",
    "Qwen/Qwen3.5-0.8B",
    "google/gemma-3-4b-it",
    "google/gemma-4-E2B-it",
    "microsoft/Phi-3-vision-128k-instruct",
    "microsoft/Phi-3.5-vision-instruct",
    "openbmb/MiniCPM-V-2",
    "openbmb/MiniCPM-Llama3-V-2_5",
    "openbmb/MiniCPM-V-2_6",
    "openbmb/MiniCPM-V-4.6",
    "openbmb/MiniCPM-o-2_6",
    "zai-org/glm-4v-9b",
    "zai-org/cogagent-9b-20241220",
    "zai-org/GLM-4.1V-9B-Thinking",
    "zai-org/GLM-4.6V-Flash",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct",
]
HEARING = ["Qwen/Qwen2-Audio-7B-Instruct", "google/gemma-4-E2B-it", "openbmb/MiniCPM-o-2_6"]


def answer(name, part, question):
    chosen = os.environ.get("OMNIZOO_TEST_PUBLISHED", "")
    if not chosen or (chosen != "all" and chosen not in name):
        pytest.skip("set OMNIZOO_TEST_PUBLISHED to a part of its name")
    with LLM(name, max_model_len=4096) as llm:
        output = llm.chat([{"role": "user", "content": [part, question]}], SamplingParams(temperature=0, max_tokens=60))
    return output[0].outputs[0].text.lower()


@pytest.mark.parametrize("name", SEEING)
def test_it_sees_a_red_circle(name):
    image = Image.new("RGB", (448, 336), "white")
    ImageDraw.Draw(image).circle((224, 168), 100, fill="red")
    assert "red" in answer(name, {"type": "image", "image": image}, "What colour is the circle?")


@pytest.mark.parametrize("name", HEARING)
def test_it_hears_beeps(name):
    seconds = np.arange(3 * 16000) / 16000
    beeps = 0.3 * np.sin(2 * np.pi * 1000 * seconds) * (seconds % 0.5 < 0.2)
    text = answer(name, {"type": "audio", "audio": (beeps, 16000)}, "What is this sound? Answer in English.")
    assert any(word in text for word in ("beep", "alarm", "tone"))
