"""Ask GLM-4V about a picture: python examples/glm4v.py photo.jpg [MODEL]"""

import argparse

from omnizoo import LLM

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image")
parser.add_argument("model", nargs="?", default="zai-org/glm-4v-9b")
parser.add_argument("--question", default="What is in this picture?")
arguments = parser.parse_args()

llm = LLM(arguments.model)
# A prompt without a placeholder becomes a user's message about the picture.
(output,) = llm.generate({"prompt": arguments.question, "multi_modal_data": {"image": arguments.image}})
print(output.outputs[0].text.strip())
