"""llama.cpp's files. The modules that import the `gguf` package are imported only for a model that needs them."""
