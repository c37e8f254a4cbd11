"""Where vLLM keeps `LoRARequest`, so that a script changes only the package's name."""
