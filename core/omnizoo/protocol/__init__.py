"""OpenAI's request bodies as the engine's records, and outputs as its response bodies. It knows no HTTP framework."""

from omnizoo.protocol.errors import RequestError

__all__ = ["RequestError"]
