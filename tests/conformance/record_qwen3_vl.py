"""Writes qwen3-vl/cases.json from transformers' Qwen3-VL. In tests/: python -m conformance.record_qwen3_vl"""

import json
import tempfile
from itertools import groupby
from pathlib import Path
from types import SimpleNamespace

import torch

from conformance import ROOT, image
from conformance.checkpoint import build

IMAGE, VIDEO = (f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
FRAMES = [f"frame{number}.png" for number in range(5)]


def asked(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


CASES = {
    "text-only": {"prompt": asked("Why is the sky blue? 请描述 café")},
    "one-image": {"prompt": asked(f"{IMAGE}Describe this image."), "media": {"image": ["square.png"]}},
    "odd-shapes-within-bounds": {
        "prompt": asked(f"{IMAGE} and {IMAGE}{IMAGE}Compare the images."),
        "media": {"image": ["large.png", "tiny.png", "strip.png"]},
        "mm_processor_kwargs": {"min_pixels": 8192, "max_pixels": 90000},
    },
    "video-odd-frames": {
        "prompt": asked(f"{VIDEO}What happens?"),
        "media": {"video": [FRAMES]},
        "mm_processor_kwargs": {"fps": 2.0},
    },
    "multi-turn-chat": {
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "One."}, {"type": "image", "file": "wide.png"}]},
            {"role": "assistant", "content": "I see shapes."},
            {"role": "user", "content": [{"type": "video", "frames": FRAMES[:2]}, {"type": "text", "text": "And?"}]},
        ],
        "mm_processor_kwargs": {"fps": 3.0},
    },
}


def their_inputs(folder, prompt, pictures=None, frames=None, numbers=None, fps=None, **areas):
    """The video processor needs torchvision, so each frame's patches come from the image processor."""
    from transformers import AutoTokenizer, Qwen3VLProcessor
    from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

    images, tokenizer = Qwen2VLImageProcessorPil.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    inputs = {}
    if pictures:
        inputs |= images(pictures, return_tensors="pt", **areas)
        first, *rest = prompt.split("<|image_pad|>")
        counts = (inputs["image_grid_thw"].prod(1) // 4).tolist()
        prompt = first + "".join("<|image_pad|>" * count + text for count, text in zip(counts, rest, strict=True))
    if frames:
        # These few small frames lie within a video's bounds, so they are only rounded to whole tokens.
        even = [*frames, *frames[-1:] * (len(frames) % 2)]
        single = images(even, return_tensors="pt", size={"shortest_edge": 1, "longest_edge": 1 << 24})
        _, down, across = single["image_grid_thw"][0].tolist()
        pairs = single["pixel_values"].view(-1, 2, down * across, 3, 2, 256)[..., 0, :].permute(0, 2, 3, 1, 4)
        inputs |= {
            "pixel_values_videos": pairs.reshape(-1, 1536),
            "video_grid_thw": torch.tensor([[len(pairs), down, across]]),
        }
        processor = object.__new__(Qwen3VLProcessor)
        processor.video_processor = SimpleNamespace(merge_size=2, temporal_patch_size=2)
        processor.vision_start_token, processor.vision_end_token = "<|vision_start|>", "<|vision_end|>"
        processor.video_token = "<|video_pad|>"
        timing = {"video_metadata": [SimpleNamespace(fps=fps, frames_indices=list(numbers or range(len(frames))))]}
        prompt = prompt.replace(VIDEO, processor.replace_video_token(inputs | timing, 0))
    return inputs | {"input_ids": tokenizer(prompt, return_tensors="pt").input_ids}


@torch.no_grad()
def record(folder, model, case):
    from transformers import AutoTokenizer

    prompt, media = case.get("prompt"), case.get("media", {})
    if prompt is None:
        template = json.loads((folder / "chat_template.json").read_text())["chat_template"]
        render = AutoTokenizer.from_pretrained(folder).apply_chat_template
        prompt = render(case["messages"], chat_template=template, tokenize=False, add_generation_prompt=True)
        parts = [part for message in case["messages"] for part in message["content"] if isinstance(part, dict)]
        media = {
            "image": [p["file"] for p in parts if "file" in p],
            "video": [p["frames"] for p in parts if "frames" in p],
        }
    pictures, frames = [*map(image, media.get("image", ()))], [*map(image, media.get("video", [()])[0])]
    inputs = their_inputs(folder, prompt, pictures, frames, **case.get("mm_processor_kwargs", {}))
    ids, tokens, logprobs = inputs["input_ids"], [], []
    kinds = (ids == model.config.image_token_id) + 2 * (ids == model.config.video_token_id)
    for _ in range(10):
        step = {"input_ids": torch.cat([ids, ids.new_tensor([tokens])], 1)}
        step["mm_token_type_ids"] = torch.nn.functional.pad(kinds, (0, len(tokens)))
        logprob, token = model(**inputs | step).logits[0, -1].log_softmax(-1).max(-1)
        tokens.append(int(token))
        logprobs.append(round(float(logprob), 5))
    runs = [[token, len(list(run))] for token, run in groupby(ids[0].tolist())]
    compact = [run if run[1] > 1 else run[0] for run in runs]
    return case | {"prompt_token_ids": compact, "output_token_ids": tokens, "logprobs": logprobs}


if __name__ == "__main__":
    from transformers import Qwen3VLForConditionalGeneration

    with tempfile.TemporaryDirectory() as scratch:
        folder = build(ROOT / "qwen3-vl", Path(scratch))
        model = Qwen3VLForConditionalGeneration.from_pretrained(folder, dtype=torch.float32).eval()
        lines = [json.dumps({"name": name} | record(folder, model, case)) for name, case in CASES.items()]
    (ROOT / "qwen3-vl/cases.json").write_text("[\n" + ",\n".join(lines) + "\n]\n")
