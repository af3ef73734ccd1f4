"""grpcio hands over waiting calls a few turns of the event loop apart, so each would get a forward of its own."""

import asyncio
import time

QUIET_TURNS = 8
MAX_HOLD_S = 4e-3


class Gathering:
    """Holds calls while others keep coming, and lets them go on together. A lone call waits only for idle turns."""

    def __init__(self) -> None:
        self._calls: list[asyncio.Future[None]] = []
        self._turns_left = 0
        self._latest = 0.0

    def join(self) -> asyncio.Future[None]:
        loop = asyncio.get_running_loop()
        if not self._calls:
            self._latest = time.monotonic() + MAX_HOLD_S
            loop.call_soon(self._turn, loop)
        self._calls.append(loop.create_future())
        self._turns_left = QUIET_TURNS
        return self._calls[-1]

    def _turn(self, loop: asyncio.AbstractEventLoop) -> None:
        self._turns_left -= 1
        if self._turns_left and time.monotonic() < self._latest:
            loop.call_soon(self._turn, loop)
            return
        calls, self._calls = self._calls, []
        for call in calls:
            if not call.cancelled():
                call.set_result(None)
