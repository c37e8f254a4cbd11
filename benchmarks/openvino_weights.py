"""Round an OpenVINO export's weights: openvino_weights.py EXPORT OUTPUT BITS. It runs in the exporter's environment.

This is the second half of `optimum-cli export openvino --weight-format int8` or `int4`, which would trace anew.
"""

import shutil
import sys

from optimum.intel import OVModelForVisualCausalLM, OVWeightQuantizationConfig

export, output, bits = sys.argv[1:]
shutil.copytree(export, output, ignore=shutil.ignore_patterns("*_model.bin", "*_model.xml"))  # such as the tokenizer
# Qwen3.5's drafting head, which does not run, has a product too narrow for a group.
rounding = OVWeightQuantizationConfig(bits=int(bits), group_size_fallback="ignore")
OVModelForVisualCausalLM.from_pretrained(export, compile=False, quantization_config=rounding).save_pretrained(output)
