"""The server on Ray Serve. Importing this imports Ray.

This process keeps the port and the guards, and Ray routes what passes to the replicas. Ray's own HTTP proxy is not
used: it reads a whole body before any guard could refuse it, and knows a conversation only by a header.
"""

import asyncio
import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector
from ray import serve
from ray.exceptions import RayError
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from starlette.types import Receive, Scope, Send

from omnizoo.cluster import Replicas
from omnizoo.log import logger
from omnizoo.prompt.messages import read_chat
from omnizoo.protocol import RequestError
from omnizoo.protocol.translation import Recalled
from omnizoo.serve.app import TRANSLATED_ROUTES, add_guards
from omnizoo.serve.middleware import json_response
from omnizoo.serve.replica import Replica
from omnizoo.serve.request_log import tally_of
from omnizoo.serve.settings import ServerSettings
from omnizoo.serve.streams import failure_events
from omnizoo.startup.budgets import RequestQuotas
from omnizoo.types import EngineError, InputError
from omnizoo.work import off_loop

_ROUTER = "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter"
_FORWARDED = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string")
_POLL_SECONDS = 10
_REQUEST_BYTES = 1 << 30
"""This process has no memory plan."""


@contextmanager
def replicated_app(settings: ServerSettings, replicas: Replicas) -> Iterator[FastAPI]:
    name, quiet = f"omnizoo-{uuid.uuid4().hex[:8]}", {"log_level": "WARNING", "enable_access_log": False}
    deployment = serve.deployment(
        Replica,
        num_replicas=replicas.count,
        ray_actor_options={"num_cpus": replicas.cpus, "num_gpus": replicas.gpus},
        max_ongoing_requests=replicas.max_requests,
        max_constructor_retry_count=2,
        request_router_config=RequestRouterConfig(request_router_class=_ROUTER),  # type: ignore[arg-type]
        graceful_shutdown_wait_loop_s=0.1,  # this process has drained by then
        logging_config=quiet,
    )
    serve.start(proxy_location="Disabled", logging_config=quiet)  # a Serve that already runs keeps its own settings
    try:
        try:
            # Without a route, no proxy that the cluster may have offers a way round the guards.
            handle = serve.run(deployment.bind(replicas, replace(settings, api_key=None)), name=name, route_prefix=None)
        except RuntimeError as error:
            # The status ends with the replica's own traceback, whose last lines say what is wrong.
            known = serve.status().applications.get(name)
            said = " ".join(status.message for status in known.deployments.values()) if known else ""
            reason = re.split(r"\nomnizoo\.[\w.]+: ", said or str(error))[-1].strip()
            raise EngineError(f"A replica could not start: {reason}") from None
        app, ingress = FastAPI(openapi_url=None), _Ingress(handle)
        app.api_route("/health", methods=["GET", "HEAD"])(ingress.health)
        app.get("/ping")(ingress.health)
        app.get("/metrics")(ingress.metrics)
        given = replicas.args.request_memory_bytes
        add_guards(app, settings, RequestQuotas.of(given or _REQUEST_BYTES, is_strict=bool(given)))
        app.mount("", ingress.forward)
        yield app
    finally:
        serve.delete(name)


class _Ingress:
    def __init__(self, handle: "DeploymentHandle[Any]") -> None:
        self._handle = handle

    async def health(self) -> Response:
        if not await self._from_each("/health"):
            raise RequestError("No replica is running. Ray's log says why.", None, 503)
        return json_response({"status": "ok"})

    async def metrics(self) -> Response:
        return Response(generate_latest(_Merged(await self._from_each("/metrics"))), media_type=CONTENT_TYPE_LATEST)

    async def forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "websocket":
            raise RequestError("/v1/realtime is not served under --ray. Start a server without it.")
        state = {name: value for name, value in scope.get("state", {}).items() if name in ("body", "recalled")}
        session = await off_loop(_session, scope["path"], state.get("body"), state.get("recalled", Recalled()))
        handle = self._handle.options(method_name="stream", stream=True, session_id=session)
        forwarded = {key: scope[key] for key in _FORWARDED if key in scope}
        messages: Any = handle.remote(forwarded | {"headers": [], "state": state})
        is_streaming = False
        try:
            async for message in messages:
                vars(tally_of(scope)).update(vars(message.pop("tally")))
                await send(message)
                is_streaming = message["type"] == "http.response.start" or message.get("more_body", False)
        except RayError as error:
            logger.error("A replica failed: %s", error)
            failure = RequestError("The replica that had this request stopped. Send it again.", None, 503)
            if not is_streaming:
                raise failure from None
            await send({"type": "http.response.body", "body": failure_events(failure, scope)})
        except BaseException:
            messages.cancel()
            raise

    async def _from_each(self, path: str) -> list[bytes]:
        """The bodies of the replicas that answer, busy or not."""
        scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
        try:
            async with asyncio.timeout(_POLL_SECONDS):
                replies = await self._handle.broadcast("get", scope).results_async(return_exceptions=True)
        except (TimeoutError, RayError):
            return []
        return [reply[1] for reply in replies if isinstance(reply, tuple) and reply[0] == 200]


def _session(path: str, body: Any, recalled: Recalled) -> str:
    """The same for every turn of a conversation: its first image, video or sound. Empty leaves the choice to Ray."""
    try:
        for kind in (kind for route, kind in TRANSLATED_ROUTES.items() if body and path.endswith(route)):
            body = kind.read(body).translate(recalled, can_think=False)[0].body
        media = read_chat(body.get("messages")).media if isinstance(body, dict) else []
    except InputError:  # the replica will say so
        return ""
    return hashlib.sha256(json.dumps(media[0].uuid or media[0].payload).encode()).hexdigest() if media else ""


class _Merged(Collector):
    """Several replicas' metrics, whose samples differ in the label `engine`."""

    def __init__(self, pages: list[bytes]) -> None:
        self._pages = pages

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for page in self._pages:
            for family in text_string_to_metric_families(page.decode()):
                if merged.setdefault(family.name, family) is not family:
                    merged[family.name].samples += family.samples
        return merged.values()
