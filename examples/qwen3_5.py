"""Asks Qwen3.5 about a picture, and again with thinking: python examples/qwen3_5.py [MODEL]"""

import argparse

from PIL import Image, ImageDraw

from omnizoo import LLM


def three_balls() -> Image.Image:
    picture = Image.new("RGB", (512, 256), "white")
    for left, colour in ((32, "red"), (192, "green"), (352, "red")):
        ImageDraw.Draw(picture).ellipse((left, 64, left + 128, 192), colour)
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="Qwen/Qwen3.5-0.8B", metavar="MODEL")
    llm = LLM(parser.parse_args().model, max_model_len=4096)
    params = llm.get_default_sampling_params()
    params.max_tokens = 512
    picture = {"type": "image", "image": three_balls()}
    for question, thinks in [("What is this?", False), ("What share of the balls is red?", True)]:
        chat = [{"role": "user", "content": [picture, question]}]
        (output,) = llm.chat(chat, params, chat_template_kwargs={"enable_thinking": thinks})
        answer = output.outputs[0]
        print(f"{question} ({output.num_cached_tokens} of {len(output.prompt_token_ids)} tokens were cached)")
        if answer.reasoning:
            print("Thoughts:", answer.reasoning)
        print(answer.text.strip(), *output.warnings, sep="\n")


if __name__ == "__main__":
    main()
