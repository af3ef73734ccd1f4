"""The front of the HTTP port. It answers inference itself, and guards the way to FastAPI for everything else."""

import asyncio
import logging
import re

from starlette.types import Message, Receive, Scope, Send

from service import console
from service.access import Access
from service.codecs.protocol import read_deadline
from service.core import Core
from service.http.connection import cancel_on_disconnect
from service.http.errors import status_of
from service.http.exchange import Exchange
from service.http.infer import infer
from service.http.listener import Listener
from service.http.predict import predict
from service.http.routes import build_routes
from service.logs import fields

log = logging.getLogger(__name__)

OPEN_PATHS = {"/health/live", "/health/ready", "/v2/health/live", "/v2/health/ready", *console.FILES}
"""Every other path needs a key, if the server has an API key."""

_INFERENCE = re.compile(r"(/v2)?/models/([^/]+)(?:/versions/([^/]+))?/(?(1)infer|predict)")


class HttpListener(Listener):
    def __init__(self, core: Core, access: Access) -> None:
        super().__init__(Application(core, access), core.settings, core.settings.http_port)


class Application:
    def __init__(self, core: Core, access: Access) -> None:
        self._core = core
        self._access = access
        self._routes = build_routes(core, access, self)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = Exchange(scope, receive, send)
        match = _INFERENCE.fullmatch(scope["path"]) if scope["method"] == "POST" else None
        if match is None:
            await self._route(exchange, receive, send)
            return

        core = self._core
        is_v2, name, version = match.groups()
        cancel_on_disconnect(scope)
        try:
            exchange.require_use(self._access)
            timeout = exchange.header(b"x-timeout-ms")
            deadline = None if timeout is None else read_deadline(timeout, exchange.started, "X-Timeout-Ms")
            served = await core.resolve(name, version, deadline)
            core.check_room(served, exchange.declared_length(core.settings.max_request_bytes))
            content_type, body, headers = await (infer if is_v2 else predict)(core, served, exchange, deadline)
        except (Exception, asyncio.CancelledError) as error:
            core.record(name, "http", str(status_of(error)), exchange.started, exchange.id, error)
            await exchange.refuse(error)
        else:
            core.record(name, "http", "200", exchange.started, exchange.id)
            await exchange.reply(200, content_type, body, headers)

    async def _route(self, exchange: Exchange, receive: Receive, send: Send) -> None:
        replied = False

        async def send_with_id(message: Message) -> None:
            nonlocal replied
            if message["type"] == "http.response.start":
                replied = True
                extra = [(b"x-request-id", exchange.id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message.get("headers", ()), *extra]
            await send(message)

        scope = exchange.scope
        scope["state"]["exchange"] = exchange
        try:
            if scope["path"] not in OPEN_PATHS:
                exchange.require_use(self._access)
            await self._routes(scope, receive, send_with_id)
        except Exception as error:
            if status_of(error) == 500:
                log.exception("%s %r failed", scope["method"], scope["path"], extra=fields(request_id=exchange.id))
            if not replied:
                await exchange.refuse(error)
