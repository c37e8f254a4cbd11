"""Read a page with GLM-OCR: python examples/glm_ocr.py page.png [MODEL]"""

import argparse

from omnizoo import LLM, SamplingParams

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("model", nargs="?", default="zai-org/GLM-OCR")
parser.add_argument("--kind", choices=("Text", "Table", "Formula"), default="Text")
arguments = parser.parse_args()

llm = LLM(arguments.model)
content = [{"type": "image", "image": arguments.image}, f"{arguments.kind} Recognition:"]
(output,) = llm.chat([{"role": "user", "content": content}], SamplingParams(temperature=0, max_tokens=4096))
print(output.outputs[0].text.strip(), *output.warnings, sep="\n")
