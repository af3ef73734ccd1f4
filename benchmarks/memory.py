"""Whether a server's memory grows over many loads and unloads, and over many requests.

Run from the checkout, with h2load installed: `python -m benchmarks.memory [--cycles 200] [--requests 1000000]`.
"""

import argparse
import contextlib
import io
import re
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil

from benchmarks.peers.callers import HttpCaller
from benchmarks.peers.environments import program
from benchmarks.peers.models import Models
from tests.service.servers import serve

STAGES = 4
WARM_UP = 0.02
"""The share of the work done again before the first reading, since imports and first buffers are not growth."""
CALLERS = 32
SETTLING_S = 0.5
PATIENCE_S = 900


def readings(server, work, count):
    """Resident megabytes and open files: after a warm-up, and then after each stage."""
    process = psutil.Process(server.process.pid)
    for share in (WARM_UP, *[1 / STAGES] * STAGES):
        work(max(round(count * share), 1))
        time.sleep(SETTLING_S)
        yield process.memory_info().rss / 2**20, process.num_fds()


def cycling(server, models, name):
    caller = HttpCaller.open_protocol(server.http_port, name, models.input(name), binary=True)

    def work(cycles):
        for _ in range(cycles):
            server.http.post(f"/models/{name}/load").raise_for_status()
            models.check(name, caller.ask(), "Emeritus")
            server.http.post(f"/models/{name}/unload").raise_for_status()

    return work


def requesting(server, models, name):
    caller = HttpCaller.open_protocol(server.http_port, name, models.input(name), binary=False)
    body = models.scratch / "body"
    body.write_bytes(caller.body)
    server.http.post(f"/models/{name}/load").raise_for_status()

    def work(requests):
        options = ["--h1", f"-n{requests}", f"-c{min(CALLERS, requests)}", "-d", body]
        command = [program("h2load"), *options, "-H", "content-type: application/json", caller.url]
        report = subprocess.run(command, check=True, capture_output=True, text=True, timeout=PATIENCE_S).stdout
        if int(re.search(r"status codes: (\d+) 2xx", report)[1]) != requests:
            raise SystemExit(f"not every request was answered:\n{report}")
        models.check(name, caller.ask(), "Emeritus")

    return work


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cycles", type=int, default=200)
    parser.add_argument("--requests", type=int, default=1_000_000)
    options = parser.parse_args()
    trials = (
        (cycling, "resnet18", options.cycles, "loads, forwards and unloads of ResNet-18"),
        (requesting, "mlp", options.requests, "JSON requests to the small MLP"),
    )
    with tempfile.TemporaryDirectory() as scratch:
        models = Models.without_mxnet(Path(scratch))
        for prepare, name, count, title in (trial for trial in trials if trial[2]):
            repository = Path(scratch, f"{name}-repository")
            repository.mkdir()
            models.checkpoint(name).rename(repository / name)
            arguments = repository, "--device", "cpu", "--load", "none"
            with contextlib.redirect_stdout(io.StringIO()), serve(*arguments) as server:
                megabytes, files = np.transpose(list(readings(server, prepare(server, models, name), count)))
            print(f"{count:,} {title}: {megabytes[-1] / megabytes[0] - 1:+.1%}")
            print(f"  MB resident: {', '.join(f'{size:.1f}' for size in megabytes)}")
            print(f"  open files: {files[0]:.0f}, then {files[-1]:.0f}", flush=True)


if __name__ == "__main__":
    main()
