"""One connection: uvicorn's, with limits on slow and oversized requests, and word of a caller who has gone."""

import asyncio
import logging
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Literal, TypeAlias
from urllib.parse import unquote

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from service.http.cycle import Cycle
from service.http.errors import HEADERS
from service.http.exchange import Exchange

MAX_HEAD_BYTES = 64 << 10
MAX_PIPELINED = 256
MIN_PROGRESS_BYTES = 16 << 10
"""What a body, in either direction, must move in each period of patience."""

_HEAD_TOO_LARGE = f"the request's line and headers are past the limit of {MAX_HEAD_BYTES} bytes"

Handler: TypeAlias = Callable[[Exchange], Awaitable[None]]
"""It replies before it returns."""

log = logging.getLogger(__name__)


class Connection(HttpToolsProtocol):
    cycle: Cycle
    app: Handler
    pipeline: deque[Cycle]  # type: ignore[assignment]

    _running: Cycle | None = None
    _task: asyncio.Task[None] | None = None
    _idle: asyncio.Future[None] | None = None
    _refusal = b""
    """The connection's last words, once it is known that it cannot go on."""
    _in_body = False
    _requests = 0
    _received = 0
    _unparsed = 0
    """Bytes since the parser last finished a head or a request, or gave a piece of a body."""
    _wait: tuple[str | None, int] = (None, 0)
    _wait_began = 0.0
    _wait_position = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if self.limit_concurrency is not None and len(self.connections) > self.limit_concurrency:
            self.connections.discard(self)
            self._refuse(429, f"the port has {self.limit_concurrency} connections, the limit of --max-connections")

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._wake()
        if self._running is not None and not self._running.response_complete:
            self._running.disconnected = True
            self._running.discard_body()
            self._running.message_event.set()
            if self._task is not None and self._running.cancellable and not self._running.response_started:
                self._task.cancel()

    def data_received(self, data: bytes) -> None:
        if self._refusal:
            return
        self._received += len(data)
        self._unparsed += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, OverflowError):
                self._refuse(431, _HEAD_TOO_LARGE)
            else:
                self._refuse(400, "the request is not valid HTTP/1.1")
        else:
            if self._unparsed > MAX_HEAD_BYTES:
                self._refuse(431, _HEAD_TOO_LARGE)

    def on_headers_complete(self) -> None:
        if self._unparsed > MAX_HEAD_BYTES and self._head_bytes() > MAX_HEAD_BYTES:
            raise OverflowError
        if len(self.pipeline) >= MAX_PIPELINED:
            self._refuse(429, f"more than {MAX_PIPELINED} requests wait on one connection")
            raise OverflowError
        self._unparsed = 0
        if not self.parser.should_upgrade():
            self._in_body = True
            self._begin_cycle()

    def on_body(self, body: bytes) -> None:
        self._unparsed = 0
        if not self.cycle.response_complete:
            self.cycle.add_piece(body)

    def on_message_complete(self) -> None:
        if self._in_body:
            self._in_body = False
            self._unparsed = 0
            self._requests += 1
            self.cycle.more_body = False
            self.cycle.message_event.set()

    def on_response_complete(self) -> None:
        if self._running is not None:
            self._running.discard_body()
        # uvicorn would also start a timer for the idle connection, which `drop_if_stalled` watches instead.
        if not self.transport.is_closing():
            self.flow.resume_reading()
            if self.pipeline:
                self._start(self.pipeline.pop())
            elif self._refusal:
                self._close_with(self._refusal)

    def _begin_cycle(self) -> None:
        """uvicorn's `on_headers_complete`, which has no way to be given another class of cycle."""
        scope, url, earlier = self.scope, httptools.parse_url(self.url), self.cycle
        path = url.path.decode("ascii")
        scope["http_version"] = version = self.parser.get_http_version()
        scope["method"] = self.parser.get_method().decode("ascii")
        scope["path"] = unquote(path) if "%" in path else path
        scope["raw_path"] = url.path
        scope["query_string"] = url.query or b""
        self.headers = []  # Or a chunked body's trailers would join the request's headers.
        self.cycle = Cycle(
            scope,
            self.transport,
            self.flow,
            self.logger,
            self.access_logger,
            False,
            self.server_state.default_headers,
            asyncio.Event(),
            self.expect_100_continue,
            version != "1.0" and self.parser.should_keep_alive(),
            self.on_response_complete,
        )
        if earlier is None or earlier.response_complete:
            self._start(self.cycle)
        else:
            self.flow.pause_reading()
            self.pipeline.appendleft(self.cycle)

    def _start(self, cycle: Cycle) -> None:
        # With pipelining, `self.cycle` is the newest request, which need not be this one.
        self._running = cycle
        if self._task is None:
            self._task = self.loop.create_task(self._serve())
            self._task.add_done_callback(self.tasks.discard)
            self.tasks.add(self._task)
        self._wake()

    async def _serve(self) -> None:
        """One task runs a connection's requests in turn, which costs less than a task for each."""
        served = None
        while self._running is not served or not self.transport.is_closing():
            if self._running is served or self._running is None:
                self._idle = self.loop.create_future()
                await self._idle
            else:
                served = self._running
                if self.flow.write_paused:
                    await self.flow.drain()
                try:
                    await self.app(Exchange(served))
                except Exception:
                    log.exception("a reply could not be written")
                    self.transport.abort()
        self._task = None

    def _wake(self) -> None:
        if self._idle is not None and not self._idle.done():
            self._idle.set_result(None)

    def drop_if_stalled(self, now: float, patience_s: float) -> None:
        """Called now and then, which is cheaper than a timer for each request."""
        awaited = self._awaited()
        position = self.transport.get_write_buffer_size() if awaited == "reader" else self._received
        moving = awaited in ("body", "reader") and abs(position - self._wait_position) >= MIN_PROGRESS_BYTES
        if awaited is None or moving or self._wait != (awaited, self._requests):
            self._wait, self._wait_began, self._wait_position = (awaited, self._requests), now, position
        elif now - self._wait_began >= (self.timeout_keep_alive if awaited == "next request" else patience_s):
            if awaited == "body" or (awaited == "head" and self._unparsed):
                self._refuse(408, f"the request's {awaited} stalled for {patience_s:g} seconds")
            elif awaited == "next request":
                self.transport.close()
            else:
                self.transport.abort()

    def _awaited(self) -> Literal["next request", "head", "body", "refused body", "reader"] | None:
        """What the caller owes us. None while the server has the next move."""
        if self.transport.get_write_buffer_size():
            return "reader"
        answered = self.cycle is None or self.cycle.response_complete
        if not self._in_body:
            if not answered:
                return None
            return "next request" if self._requests and not self._unparsed else "head"
        if answered:
            return "refused body"
        return None if self.flow.read_paused or self.cycle.waiting_for_100_continue else "body"

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client and `curl --http2` offer HTTP/2 with a request, and the parser then skips its body."""
        headers = [b"%s: %s\r\n" % header for header in self.headers if header[0] != b"upgrade"]
        if len(headers) == len(self.headers):
            self._refuse(400, "this server is not a proxy")
            return
        line = b"%s %s HTTP/1.1\r\n" % (self.parser.get_method(), self.url)
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"".join([line, *headers, b"\r\n", rest]))

    def _head_bytes(self) -> int:
        return len(self.url) + sum(len(name) + len(value) + 4 for name, value in self.headers)

    def _refuse(self, status: int, message: str) -> None:
        """Refuse the request that is arriving, and close. Whole requests ahead of it are answered first."""
        if self._refusal:
            return
        body = orjson.dumps({"error": message})
        extra = b"".join(b"%s: %s\r\n" % header for header in HEADERS.get(status, ()))
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n\r\n" % len(body)
        self._refusal = STATUS_LINE[status] + extra + head + body
        if not self._in_body:
            if self.cycle is None or self.cycle.response_complete:
                self._close_with(self._refusal)
        elif self.pipeline:
            self.pipeline.popleft()
        else:
            self._close_with(b"" if self.cycle.response_started else self._refusal)

    def _close_with(self, reply: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(reply)
            self.transport.close()
