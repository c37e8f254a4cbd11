"""Shrinks LLaVA-1.5 and records what transformers makes of two requests."""

from PIL import Image

from omnizoo.testing import make_tiny_checkpoint, record_pack

wide = Image.effect_mandelbrot((90, 53), (-2, -1, 1, 1), 30)
tall = Image.merge("RGB", [wide, wide.rotate(40), wide.rotate(180)]).resize((41, 77))
chat = [{"role": "user", "content": [{"type": "image", "image": wide}, {"type": "text", "text": "What is this?"}]}]
prompt = {"prompt": "USER: <image> or <image>? ASSISTANT:", "multi_modal_data": {"image": [tall, wide]}}

make_tiny_checkpoint("llava-settings", "tiny-llava")
print("Recorded", record_pack("tiny-llava", "llava-pack", [chat, prompt]))
