"""Tensor parallelism: the engine's own process is rank 0, and starts a worker process for each other rank."""
