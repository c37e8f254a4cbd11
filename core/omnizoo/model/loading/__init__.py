"""From stored tensors to the matrices that kernels take: formats, shards and adapters."""
