from engine.conftest import llm, shared_llm

__all__ = ["llm", "shared_llm"]
