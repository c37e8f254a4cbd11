"""Holds a chat of two turns with a text model: python examples/text.py [MODEL]"""

import argparse

from omnizoo import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="MODEL")
    llm = LLM(parser.parse_args().model)
    messages = []
    for question in ("What is the capital of France?", "Which river flows through it?"):
        messages.append({"role": "user", "content": question})
        (output,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=512))
        answer = output.outputs[0].text.strip()
        messages.append({"role": "assistant", "content": answer})
        print(question, answer, *output.warnings, sep="\n")


if __name__ == "__main__":
    main()
