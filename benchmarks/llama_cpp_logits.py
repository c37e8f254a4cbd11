"""llama.cpp's side of `quality`, in the peer's environment: MODEL IMAGE_TOKEN ANSWERS RESULT.

It is given float32's prompts and image rows, so neither its preprocessing nor its tower counts against it.
"""

import ctypes
import sys
from itertools import groupby

import llama_cpp
import torch
from torch import Tensor


def feed(llama: llama_cpp.Llama, start: int, inputs: Tensor, has_outputs: bool = False) -> Tensor | None:
    """Tokens, or rows of features, from position `start`."""
    count, is_rows = len(inputs), inputs.is_floating_point()
    batch = llama_cpp.llama_batch_init(count, inputs.shape[1] if is_rows else 0, 1)
    ctypes.memmove(batch.embd if is_rows else batch.token, inputs.data_ptr(), inputs.nbytes)
    batch.n_tokens = count
    for index in range(count):
        batch.pos[index], batch.logits[index] = start + index, has_outputs
        batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
    if status := llama_cpp.llama_decode(llama.ctx, batch):
        raise RuntimeError(f"llama_decode gave {status}")
    llama_cpp.llama_batch_free(batch)
    if not has_outputs:
        return None
    logits = torch.empty(count, llama.n_vocab())
    ctypes.memmove(logits.data_ptr(), llama_cpp.llama_get_logits(llama.ctx), logits.nbytes)
    return logits


def main(model: str, image_token: str, answers: str, result: str) -> None:
    threads = torch.get_num_threads()
    llama = llama_cpp.Llama(model, n_ctx=1024, n_threads=threads, n_threads_batch=threads, verbose=False)
    found = []
    for answer in torch.load(answers, weights_only=True):
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(llama.ctx), True)
        *before, last = answer["prompt"]
        rows, position = answer["rows"].float().contiguous(), 0
        for is_image, run in groupby(before, int(image_token).__eq__):
            tokens = torch.tensor(list(run), dtype=torch.int32)
            feed(llama, position, rows[: len(tokens)] if is_image else tokens)
            rows, position = rows[is_image * len(tokens) :], position + len(tokens)
        found.append(feed(llama, position, torch.tensor([last, *answer["tokens"][:-1]], dtype=torch.int32), True))
    torch.save(found, result)


if __name__ == "__main__":
    main(*sys.argv[1:])
