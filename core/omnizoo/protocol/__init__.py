"""OpenAI's and Anthropic's requests as the engine's records, and outputs as their responses, without HTTP."""

from omnizoo.protocol.errors import RequestError

__all__ = ["RequestError"]
