"""The server's own options, from which its flags are made."""

from dataclasses import dataclass
from typing import Literal

from omnizoo.fields import Checked, option
from omnizoo.types import InputError


@dataclass(frozen=True, kw_only=True)
class ServerSettings(Checked):
    host: str = option("127.0.0.1", "The address to listen on; 0.0.0.0 opens the server to the network.")
    port: int = option(8000, "0 takes a free one.", minimum=0, maximum=65535)
    api_key: list[str] | None = option(None, "Keys that clients must send. Or set OMNIZOO_API_KEY or VLLM_API_KEY.")
    served_model_name: list[str] | None = option(None, "The model's names in requests. Default: MODEL.")
    lora_modules: list[str] | None = option(None, "Adapters to serve as models, each as NAME=PATH.")
    allowed_media_domains: list[str] | None = option(None, "Fetch media only from these hosts, even private ones.")
    allowed_origins: list[str] | None = option(None, "Other sites whose pages may call the server; * is any.")
    max_body_bytes: int = option(64 << 20, "Of one request.", minimum=1)
    max_body_seconds: float = option(120.0, "To upload one request, and before that to wait for memory.", above=0)
    max_fetch_bytes: int = option(256 << 20, "Of all the URLs in one request.", minimum=1)
    max_fetch_seconds: float = option(30.0, "To download all the URLs in one request.", above=0)
    max_stored_bytes: int = option(256 << 20, "Of what /v1/responses keeps in memory; 0 keeps nothing.", minimum=0)
    max_concurrent_requests: int = option(512, "Running or waiting; one more gets 429.", minimum=1)
    shutdown_timeout: int = option(300, "Seconds that requests get to finish after SIGTERM.", minimum=0)
    enable_force_include_usage: bool = option(False, "End every stream with its usage.")
    enable_log_requests: bool = option(True, "Log a line for each request: route, status, tokens and times.")
    disable_log_requests: bool = option(False, "The same as --no-enable-log-requests.")
    disable_uvicorn_access_log: bool = option(False, "Likewise.")
    disable_fastapi_docs: bool = option(False, "Do not serve /openapi.json.")
    root_path: str | None = option(None, "The prefix under which a proxy offers the server.")
    ssl_certfile: str | None = option(None, "Serve HTTPS with this certificate.")
    ssl_keyfile: str | None = option(None, "The certificate's key.")
    uvicorn_log_level: Literal["critical", "error", "warning", "info", "debug", "trace"] = option(
        "warning", "Of the HTTP server's own log."
    )

    @property
    def logs_requests(self) -> bool:
        return self.enable_log_requests and not (self.disable_log_requests or self.disable_uvicorn_access_log)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not all(key.strip() for key in self.api_key or ()):
            raise InputError("The API key is empty. Give one, or leave the option out to serve without a key.")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise InputError("--ssl-keyfile needs --ssl-certfile.")
