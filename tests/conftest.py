import os
import signal

import torch

# A shell starts background jobs with Ctrl-C ignored. The tests of Ctrl-C, and their child processes, need it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Triton reads this when it is imported, which transformers may do while any test file is collected.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
