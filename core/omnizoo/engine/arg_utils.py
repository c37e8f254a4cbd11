"""Where vLLM keeps `EngineArgs`."""

from omnizoo.engine_args import AsyncEngineArgs, EngineArgs

__all__ = ["AsyncEngineArgs", "EngineArgs"]
