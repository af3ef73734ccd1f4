"""One request on a connection: uvicorn's, without its copies of the body, and with a reply in one write."""

import asyncio
from collections import deque
from typing import Any

from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

_JOINED_BYTES = 16 << 10  # Below this, a copy is quicker than a list of pieces.


class Cycle(RequestResponseCycle):
    cancellable = False
    """Whether its handler is cancelled if the caller leaves. ASGI's own way would cost a second task."""

    _unread = 0
    _pieces: deque[bytes]

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._pieces = deque()

    def add_piece(self, piece: bytes) -> None:
        if self._unread > HIGH_WATER_LIMIT:
            self.flow.pause_reading()
        self._unread += len(piece)
        if self._pieces and len(self._pieces[-1]) + len(piece) < _JOINED_BYTES:
            self._pieces[-1] += piece
        else:
            self._pieces.append(piece)
        self.message_event.set()

    def take_whole_body(self) -> bytes | None:
        """The body, if it has all arrived in one piece."""
        whole = not self.more_body and len(self._pieces) == 1 and not self.disconnected and not self.flow.read_paused
        return self._pieces.pop() if whole else None

    def discard_body(self) -> None:
        """What arrived of a refused request would otherwise stay until the connection's next one."""
        self._pieces.clear()

    async def receive(self) -> Any:
        if not self._pieces:
            message = await super().receive()
            if not self._pieces or message["type"] != "http.request":
                return message
        elif self.disconnected or self.response_complete:
            return {"type": "http.disconnect"}
        self.waiting_for_100_continue = False
        piece = self._pieces.popleft()
        self._unread -= len(piece)
        if not self._pieces:
            self.message_event.clear()
            # A caller's leaving is only noticed while its socket is read.
            self.flow.resume_reading()
        return {"type": "http.request", "body": piece, "more_body": self.more_body or bool(self._pieces)}

    def reply(self, status: int, headers: list[tuple[bytes, bytes]], body: bytes) -> None:
        """Written at the loop's next turn. A batch's replies then leave together, and wake their reader less often."""
        headers += self.default_headers
        if not self.keep_alive:
            headers.append((b"connection", b"close"))
        lines = b"\r\n".join(map(b": ".join, headers))
        if len(lines.splitlines()) != len(headers):
            raise RuntimeError("a header of the reply holds a line break")
        head = b"%b%b\r\ncontent-length: %d\r\n\r\n" % (STATUS_LINE[status], lines, len(body))
        self.response_started = True
        self.waiting_for_100_continue = False
        asyncio.get_running_loop().call_soon(self._write, head, b"" if self.scope["method"] == "HEAD" else body)

    def _write(self, head: bytes, body: bytes) -> None:
        if self.transport.is_closing():
            return
        if len(body) < _JOINED_BYTES:
            self.transport.write(head + body)
        else:
            self.transport.writelines((head, body))
        self.response_complete = True
        if not self.keep_alive:
            self.transport.close()
        self.on_response()
