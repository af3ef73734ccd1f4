"""The order of measuring. Contestants take turns within a row, so a slow spell of the machine falls on all alike."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import psutil

from benchmarks.peers import processes
from benchmarks.peers.callers import Sample
from benchmarks.peers.engines import Engine
from benchmarks.peers.rows import Row
from benchmarks.peers.servers import Server

STARTS = 3
_SMALL = Row("mlp", "json", 1)


class Footprint(NamedTuple):
    """Of a server with only the MLP, after a second of requests."""

    start_s: float
    pss_mb: float
    rss_mb: float


@dataclass
class Results:
    samples: dict[Row, dict[str, list[Sample]]] = field(default_factory=lambda: defaultdict(lambda: defaultdict(list)))
    first_starts: dict[str, Footprint] = field(default_factory=dict)
    later_starts: dict[str, Footprint] = field(default_factory=dict)
    stolen_percent: float = 0.0
    """Of the processors' time during the rounds: what a virtual machine's host gave to others."""

    def median(self, row: Row, name: str, figure: str = "rate") -> float | None:
        values = [getattr(sample, figure) for sample in self.samples.get(row, {}).get(name, ())]
        return statistics.median(values) if values and None not in values else None


def weigh(server: Server, results: Results) -> None:
    footprints = []
    for _ in range(1 + STARTS):
        with server.running([_SMALL]):
            server.measure(_SMALL, 1)
            memory = (processes.megabytes(server.process, measure) for measure in ("pss", "rss"))
            footprints.append(Footprint(server.start_s, *memory))
    results.first_starts[server.name] = footprints[0]
    results.later_starts[server.name] = Footprint(*map(statistics.median, zip(*footprints[1:], strict=True)))


def race(contestants: Sequence[Server | Engine], rows: Sequence[Row], rounds: int, seconds: int, results: Results):
    fields = {row: [contestant for contestant in contestants if contestant.takes(row)] for row in rows}
    with contextlib.ExitStack() as stack:
        for contestant in contestants:
            if own := [row for row in rows if contestant in fields[row]]:
                print(f"Starting {contestant.name}, and checking its answers", flush=True)
                stack.enter_context(contestant.running(own))
        for row, entrants in fields.items():
            for contestant in entrants:
                if isinstance(contestant, Server):
                    contestant.measure(row, 1)  # Java's compiler and each batcher settle.
        psutil.cpu_times_percent()
        for turn in range(rounds):
            print(f"Round {turn + 1} of {rounds}", flush=True)
            for row, entrants in fields.items():
                length = seconds if row.is_small or row.wire == "graph" else 3 * seconds
                for contestant in entrants[:: -1 if turn % 2 else 1]:
                    results.samples[row][contestant.name].append(contestant.measure(row, length))
        results.stolen_percent = psutil.cpu_times_percent().steal
