"""The server's life: take the port, load the model, serve, drain."""

import asyncio
import gc
import ipaddress
import os
import signal
import socket
import threading
from contextlib import ExitStack

import uvicorn

from omnizoo import cluster
from omnizoo.engine_args import EngineArgs
from omnizoo.log import logger
from omnizoo.serve.app import build_app
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.models import ServedModels
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import InputError

_FAREWELL_SECONDS, _EXIT_SECONDS = 2, 60
# Longer than clients keep an idle connection, or one could be closed just as a request is sent on it.
_KEEP_ALIVE_SECONDS = 75


def serve(args: EngineArgs, settings: ServerSettings, ray_address: str | None, num_replicas: int | None) -> None:
    """Without `ray_address`, the engine runs in this process."""
    with ExitStack() as stack:
        listener = stack.enter_context(_bind(settings))  # first, so that a taken port is not found after a long load
        if ray_address is None:
            guard, models = MediaGuard(settings, args.allowed_local_media_path), ServedModels(args, settings)
            stack.enter_context(models.front)
            app = build_app(models, settings, guard)
        else:
            replicas = stack.enter_context(cluster.connect(ray_address, num_replicas, args))
            from omnizoo.serve.on_ray import replicated_app

            app = stack.enter_context(replicated_app(settings, replicas))
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws_max_size=settings.max_body_bytes,
            ws_per_message_deflate=False,
            log_level=settings.uvicorn_log_level,
            access_log=not settings.disable_uvicorn_access_log,
            root_path=settings.root_path or "",
            ssl_certfile=settings.ssl_certfile,
            ssl_keyfile=settings.ssl_keyfile,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=settings.shutdown_timeout,
        )
        config.load()
        server = uvicorn.Server(config)
        # uvicorn raises the signal again once it has drained, which would otherwise kill the process.
        signal.signal(signal.SIGTERM, server.handle_exit)
        listener.listen(config.backlog)
        _announce(listener, (settings.served_model_name or [args.model])[0], settings)
        gc.freeze()  # or each full collection would stop all requests to look at PyTorch's objects
        asyncio.run(_run(server, listener))


async def _run(server: uvicorn.Server, listener: socket.socket) -> None:
    await server.serve([listener])
    if tasks := server.server_state.tasks:  # cancelled, and telling their clients so
        await asyncio.wait(tasks, timeout=_FAREWELL_SECONDS)
    # Whatever hangs from here on, the process ends.
    (deadline := threading.Timer(_EXIT_SECONDS, os._exit, [0])).daemon = True
    deadline.start()


def _bind(settings: ServerSettings) -> socket.socket:
    try:
        found = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"Cannot listen on {settings.host}:{settings.port}: {error}. Change --host or --port."
        ) from None
    return listener


def _announce(listener: socket.socket, model: str, settings: ServerSettings) -> None:
    host, port = listener.getsockname()[:2]
    if not settings.api_key and not ipaddress.ip_address(host).is_loopback:
        logger.warning("Anyone who can reach this machine can use the server. Set --api-key.")
    scheme = "https" if settings.ssl_certfile else "http"
    logger.info("Serving %s at %s://%s:%d", model, scheme, f"[{host}]" if ":" in host else host, port)
