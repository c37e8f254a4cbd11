"""One engine with the routes, as a Ray Serve replica. Its requests have been admitted in `on_ray`."""

import asyncio
from collections.abc import AsyncIterator
from importlib import import_module
from typing import Any

from ray import serve
from ray.util import get_node_ip_address
from starlette.types import Message, Scope, Send

from omnizoo.cluster import Replicas
from omnizoo.serve.app import build_routes
from omnizoo.serve.holding import Holding
from omnizoo.serve.media import MediaGuard
from omnizoo.serve.middleware import ErrorMiddleware
from omnizoo.serve.models import ServedModels
from omnizoo.serve.request_log import tally_of
from omnizoo.serve.settings import ServerSettings
from omnizoo.types import EngineError


class Replica:
    def __init__(self, replicas: Replicas, settings: ServerSettings) -> None:
        _keep_to_node_address()
        args = replicas.take_share()
        guard = MediaGuard(settings, args.allowed_local_media_path)
        self._models, self._patience = ServedModels(args, settings), settings.max_body_seconds
        self._app = build_routes(self._models, settings, guard, engine_number=serve.get_replica_context().rank.rank)
        self._app.add_middleware(ErrorMiddleware)

    async def check_health(self) -> None:
        """Ray replaces a replica for which this raises."""
        if self._models.front.errored:
            raise EngineError("The engine has stopped.")

    async def stream(self, scope: Scope) -> AsyncIterator[Message]:
        """The response, as ASGI's messages, each with the tally so far. Cancelling it aborts the request."""
        messages: asyncio.Queue[Message | None] = asyncio.Queue()
        route = asyncio.ensure_future(self._route(scope, messages.put))
        route.add_done_callback(lambda _: messages.put_nowait(None))
        try:
            while message := await messages.get():
                yield {**message, "tally": tally_of(scope)}  # the ingress stops listening after the last
            route.result()
        finally:
            route.cancel()

    async def get(self, scope: Scope) -> tuple[int, bytes]:
        start, *rest = [message async for message in self.stream(scope)]
        return start["status"], b"".join(message["body"] for message in rest)

    async def _route(self, scope: Scope, send: Send) -> None:
        with Holding(self._models.front.config.budgets.request_quotas, self._patience) as holding:
            scope.setdefault("state", {})["holding"] = holding
            await self._app(scope, asyncio.Future, send)


def _keep_to_node_address() -> None:
    """Ray gives each replica a gRPC port on every interface, even in an instance on loopback, and has no setting."""
    internals: Any = import_module("ray.serve._private.replica")
    add_port, host = internals.add_port_to_grpc_server, get_node_ip_address()
    host = f"[{host}]" if ":" in host else host
    internals.add_port_to_grpc_server = lambda server, address: add_port(server, address.replace("[::]", host))
