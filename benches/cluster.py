"""Start lag: several nodes, and jobs that are all due in the same second.

A node reads PORT or STORE, JOBS, CRON, PERIOD_MS, LEASE_MS, WORK_MS and OUT from its
environment, and prints "ready" once it can claim. On SIGTERM it writes a line
"<job> <tick in ms> <start in µs>" for each start to OUT, and exits.
"""

import math
import signal
import time
from collections import Counter
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path

from servers import PEERS, RELEASE, ROOT, Argv, Redis, delayed, folder, postgres, start

PROGRAMS: dict[str, Argv] = {
    "solocron": [RELEASE / "examples/bench_node"],
    "setnx": [PEERS / "setnx"],
    "tokio-cron-scheduler": [PEERS / "tcs"],
    "BullMQ": ["node", ROOT / "benches/peers/bullmq/node.js"],
}
PEER_TUNING = {"THREADS": 1, "PIPELINE": 1024, "CONCURRENCY": 50}

Figures = dict[str, float]


class Cluster:
    def __init__(
        self, stack: ExitStack, peer: str, settings: Mapping[str, object], nodes: int = 3
    ) -> None:
        self.files = [folder(stack) / "starts" for _ in range(nodes)]
        shared = {"LEASE_MS": 30_000, "WORK_MS": 0, "NODES": nodes, **PEER_TUNING, **settings}
        self.nodes = [
            start(stack, PROGRAMS[peer], {**shared, "NODE": number, "OUT": file})
            for number, file in enumerate(self.files)
        ]
        for node in self.nodes:
            if not (node.stdout and node.stdout.readline().startswith("ready")):
                raise RuntimeError(f"a node of {peer} did not start")

    def peak_megabytes(self) -> float:
        statuses = (Path(f"/proc/{node.pid}/status").read_text() for node in self.nodes)
        return max(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) / 1024

    def stop(self) -> list[tuple[int, ...]]:
        """Every start, as node, job, tick in ms and time in µs."""
        for node in self.nodes:
            node.terminate()
        if any(node.wait(60) for node in self.nodes):
            raise RuntimeError("a node failed")
        return [
            (node, *map(int, line.split()))
            for node, file in enumerate(self.files)
            for line in file.read_text().splitlines()
        ]


def sleep_until(moment: float) -> None:
    time.sleep(max(0, moment - time.time()))


def start_lag(
    peer: str, jobs: int, store: str = "redis", nodes: int = 3, varied: bool = False
) -> Figures:
    """One run. The first whole period after the nodes are ready is a warm-up."""
    period, ticks = (1, 15) if jobs == 1 else (5, 3) if jobs <= 10_000 else (10, 3)
    with ExitStack() as stack:
        redis = Redis(stack)
        settings: dict[str, object] = {
            "PORT": delayed(redis.port, 0.002) if store == "distant redis" else redis.port,
            "JOBS": jobs,
            "CRON": f"0-59/{period} * * * * *",
            "PERIOD_MS": period * 1000,
            **({"VARIED": 1} if varied else {}),
        }
        if store == "postgres":
            settings["STORE"] = postgres(stack)
        elif store == "sqlite":
            settings["STORE"] = f"sqlite:{folder(stack)}/jobs.db"
        cluster = Cluster(stack, peer, settings, nodes)
        first = (math.ceil(time.time() / period) + 1) * period
        cpu = []
        for moment in first, first + ticks * period:
            sleep_until(moment - 0.4)
            cpu.append(redis.cpu_seconds())
        megabytes = cluster.peak_megabytes()
        starts = [row for row in cluster.stop() if 0 <= row[2] / 1000 - first < ticks * period]
    lags = sorted(at / 1000 - tick for _, _, tick, at in starts)
    distinct, shares = len({row[1:3] for row in starts}), Counter(row[0] for row in starts)
    figures = {
        "p50 ms": lags[len(lags) // 2],
        "p99 ms": lags[math.ceil(len(lags) * 0.99) - 1],
        "early": sum(lag < 0 for lag in lags),
        "doubled": len(starts) - distinct,
        "missed": jobs * ticks - distinct,
        "MB a node": megabytes,
        "% off an even share": max(abs(shares[n] * nodes / len(starts) - 1) for n in range(nodes))
        * 100,
    }
    if "redis" in store:
        figures["Redis µs a run"] = (cpu[1] - cpu[0]) / len(starts) * 1e6
    return figures


def dead_node(jobs: int) -> Figures:
    """One of three nodes freezes 0.3 s before a tick, too late for the others to notice."""
    with ExitStack() as stack:
        settings = {"PORT": Redis(stack).port, "JOBS": jobs, "CRON": "0-59/5 * * * * *"}
        cluster = Cluster(stack, "solocron", {**settings, "LEASE_MS": 6000})
        tick = (math.ceil(time.time() / 5) + 2) * 5
        sleep_until(tick - 0.3)
        cluster.nodes.pop().send_signal(signal.SIGSTOP)
        cluster.files.pop()
        sleep_until(tick + 2)
        starts = [row for row in cluster.stop() if row[2] == tick * 1000]
    return {
        "last start ms": max(row[3] for row in starts) / 1000 - tick * 1000,
        "missed": jobs - len({row[1] for row in starts}),
    }
