"""A server that is offered ten times what it can answer: its throughput, the time of a 429, and its memory.

Run from the checkout, on Linux with two cores or more: `python -m benchmarks.overload [--seconds 8] [--rounds 3]`.
The callers get one core to themselves, as they would have a machine of their own, and the server gets the others.
"""

import argparse
import asyncio
import contextlib
import io
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

import httptools
import numpy as np
import psutil
import uvloop

from benchmarks.peers.callers import HEADER_LENGTH, HttpCaller
from benchmarks.peers.models import Models
from tests.service.servers import serve

MODEL = "resnet18"
PEAK_CALLERS = (2, 16)
FILLING_S = 1
"""Left out of the figures: the queue fills in this time."""
MAX_CONNECTIONS = 2000
PATIENCE_S = 120
MB = 2**20


@dataclass
class Flood:
    """Requests at a steady rate, whatever became of those before: a caller that waits would ease the load."""

    caller: HttpCaller
    server: psutil.Process
    sent: int = 0
    answered: list[float] = field(default_factory=list)
    """When each answer came."""
    answers: set[bytes] = field(default_factory=set)
    refusal_ms: list[float] = field(default_factory=list)
    resident: int = 0
    _idle: list = field(default_factory=list)
    _connections: int = 0

    async def run(self, rate, seconds):
        url = urlsplit(self.caller.url)
        headers = {"Host": url.netloc, "Content-Length": len(self.caller.body), **self.caller.headers}
        lines = [f"POST {url.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items()), "", ""]
        request = "\r\n".join(lines).encode() + self.caller.body
        self.start = time.perf_counter() + FILLING_S
        async with asyncio.timeout(FILLING_S + seconds + PATIENCE_S), asyncio.TaskGroup() as calls:
            due = self.start - FILLING_S
            while (now := time.perf_counter()) < self.start + seconds:
                await asyncio.sleep(max(due - now, 0))
                due += 1 / rate
                calls.create_task(self._call(url, request))
                self.sent += now >= self.start
                self.resident = max(self.resident, self.server.memory_info().rss)
        for _, writer in self._idle:
            writer.close()

    async def _call(self, url, request):
        began = time.perf_counter()
        if not self._idle and self._connections == MAX_CONNECTIONS:
            raise RuntimeError(f"{MAX_CONNECTIONS} requests are unanswered")
        self._connections += not self._idle
        reader, writer = self._idle.pop() if self._idle else await asyncio.open_connection(url.hostname, url.port)
        writer.write(request)
        reply = Reply()
        parser = httptools.HttpResponseParser(reply)
        while not reply.complete:
            parser.feed_data(await reader.read(1 << 16) or b"the server closed the connection")
        ended = time.perf_counter()
        if parser.get_status_code() == 200:
            self.answered.append(ended)
            self.answers.add(reply.body[reply.json_length :])
        elif parser.get_status_code() != 429:
            raise RuntimeError(f"got {parser.get_status_code()}: {reply.body}")
        elif began >= self.start:
            self.refusal_ms.append((ended - began) * 1000)
        await writer.drain()
        self._idle.append((reader, writer))


class Reply:
    body, json_length, complete = b"", 0, False

    def on_header(self, name, value):
        if name.lower() == HEADER_LENGTH.lower().encode():
            self.json_length = int(value)

    def on_body(self, body):
        self.body += body

    def on_message_complete(self):
        self.complete = True


def measure(server, models, options):
    process = psutil.Process(server.process.pid)
    (name,) = (model["name"] for model in server.http.get("/models").json()["models"])
    caller = HttpCaller.open_protocol(server.http_port, name, models.input(MODEL), binary=True)
    ratios, refusal_ms, resident, baseline = [], [], 0, 0
    for _ in range(options.rounds):
        peak = max(caller.load(callers, options.seconds, models.scratch)[0].rate for callers in PEAK_CALLERS)
        models.check(MODEL, caller.ask(), "Emeritus")
        baseline = baseline or process.memory_info().rss
        flood = Flood(caller, process)
        uvloop.run(flood.run(options.times * peak, options.seconds))
        for answer in flood.answers:
            models.check(MODEL, np.frombuffer(answer, np.float32), "Emeritus")
        rate = sum(0 <= moment - flood.start < options.seconds for moment in flood.answered) / options.seconds
        ratios.append(rate / peak)
        refusal_ms += flood.refusal_ms
        resident = max(resident, flood.resident)
        yield f"peak {peak:.1f}/s; offered {flood.sent / options.seconds:.0f}/s, answered {rate:.1f}/s"
    yield f"throughput: {statistics.median(ratios):.2f} of the peak (rounds: {min(ratios):.2f} to {max(ratios):.2f})"
    if refusal_ms:
        median, slow = np.percentile(refusal_ms, (50, 99))
        yield f"a 429: p50 {median:.2f} ms, p99 {slow:.2f} ms, of {len(refusal_ms)}"
    yield (
        f"memory: {baseline / MB:.0f} MB at the peak rate, at most {resident / MB:.0f} MB overloaded; "
        f"{(resident - baseline) / MB:.0f} MB more, for a queue of {options.queue_mb} MB"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=8, help="of each timed part")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--times", type=float, default=10, help="the load offered, as a multiple of the peak")
    parser.add_argument("--queue-mb", type=int, default=64)
    options = parser.parse_args()
    *servers, callers = sorted(os.sched_getaffinity(0))
    if not servers:
        raise SystemExit("this needs two cores")
    with tempfile.TemporaryDirectory() as scratch:
        models = Models.without_mxnet(Path(scratch))
        os.sched_setaffinity(0, servers)
        arguments = models.checkpoint(MODEL), "--device", "cpu", "--max-queue-mb", options.queue_mb
        with contextlib.redirect_stdout(io.StringIO()), serve(*arguments) as server:
            os.sched_setaffinity(0, [callers])
            lines = list(measure(server, models, options))
    print(f"ResNet-18, binary; the server on {len(servers)} of {len(servers) + 1} cores", *lines, sep="\n")


if __name__ == "__main__":
    main()
