"""Ask CogAgent for each step of a task: python examples/cogagent.py "Open the settings" [MODEL] --screenshots 1.png

It prints the operations and performs none.
"""

import argparse

import PIL.Image

from omnizoo import LLM
from omnizoo_glm4v.cogagent import PLATFORMS, Answer, build_query, parse_answer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("task")
parser.add_argument("model", nargs="?", default="zai-org/cogagent-9b-20241220")
parser.add_argument("--screenshots", nargs="+", required=True, help="the screen before each step")
parser.add_argument("--platform", choices=PLATFORMS, default="WIN")
arguments = parser.parse_args()

llm = LLM(arguments.model)
history: list[Answer] = []
for path in arguments.screenshots:
    screenshot = PIL.Image.open(path)
    query = build_query(arguments.task, history, platform=arguments.platform)
    (output,) = llm.generate({"prompt": query, "multi_modal_data": {"image": screenshot}})
    answer = parse_answer(output.outputs[0].text, screenshot.size)
    if answer.operation is None:
        print("No operation in this answer:", output.outputs[0].text)
        break
    print(answer.action)
    print(answer.operation.name, answer.operation.arguments, "(sensitive)" if answer.sensitive else "")
    if answer.operation.box:
        print("at", answer.operation.box.center)
    if answer.done:
        break
    history.append(answer)
