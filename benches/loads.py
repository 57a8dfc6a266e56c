"""Loads other than a burst of Rust handlers: processes, requests, idleness, long holds, locks."""

import asyncio
import json
import math
import subprocess
import time
from contextlib import ExitStack
from datetime import datetime
from typing import Any

from cluster import Cluster, Figures, sleep_until
from servers import PEERS, RELEASE, SOLOCRON, Redis, environment, folder, serve, start


def status(url: str) -> Any:
    argv = [str(SOLOCRON), "status", "--json", "--store", url, "--namespace", "bench"]
    return json.loads(subprocess.check_output(argv, stderr=subprocess.DEVNULL))


def finished_a_second(action: str, count: int) -> Figures:
    """Jobs on three nodes, from their tick until the last has ended."""
    with ExitStack() as stack:
        url, path = Redis(stack).url, folder(stack) / "jobs.toml"
        jobs = "".join(f"[[job]]\nname = 'j{number}'\n" for number in range(count))
        defaults = f"[defaults]\nschedule = '@every 5s'\nlease = '5s'\n{action}\n"
        path.write_text(f"store = '{url}'\nnamespace = 'bench'\n{defaults}{jobs}")
        for _ in range(3):
            start(stack, [SOLOCRON, "run", "-c", path], stderr=subprocess.DEVNULL)
        tick = math.ceil(time.time() / 5) * 5 + 10
        sleep_until(tick + 4)
        rows = status(url)
    ends = [datetime.fromisoformat(row["last_finished_at"]).timestamp() for row in rows]
    good = sum(row["last_outcome"] == "succeeded" and end > tick for row, end in zip(rows, ends))
    return {"a second": count / (max(ends) - tick), "not succeeded": count - good}


def shell_jobs() -> Figures:
    return finished_a_second("command = 'true'", 1000)


def bare_spawns() -> Figures:
    return {"a second": float(subprocess.check_output([PEERS / "spawn"]))}


def http_jobs(count: int) -> Figures:
    async def accept(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 204 No Content\r\n\r\n")
        writer.close()

    return finished_a_second(f"http = 'http://127.0.0.1:{serve(accept)}'", count)


def idle(jobs: int) -> Figures:
    with ExitStack() as stack:
        redis = Redis(stack)
        settings = {"PORT": redis.port, "JOBS": jobs, "CRON": "0 0 1 1 *", "LEASE_MS": 5000}
        Cluster(stack, "solocron", settings)
        fields = {
            "commands a second": ["total_commands_processed"],
            "bytes a second": ["total_net_input_bytes", "total_net_output_bytes"],
        }
        time.sleep(3)
        before = {name: redis.info(*names) for name, names in fields.items()}
        time.sleep(15)
        figures = {name: (redis.info(*names) - before[name]) / 15 for name, names in fields.items()}
        return {**figures, "Redis MB": redis.info("used_memory") / 2**20}


def long_holds() -> Figures:
    """10,000 attempts at once, each for ten leases of three seconds."""
    with ExitStack() as stack:
        redis, due = Redis(stack), int(time.time()) + 8
        cron = time.strftime("%S %M %H %d %m *", time.gmtime(due))
        settings = {"JOBS": 10_000, "CRON": cron, "LEASE_MS": 3000, "WORK_MS": 30_000}
        cluster = Cluster(stack, "solocron", {"PORT": redis.port, **settings})
        sleep_until(due + 33)
        good = sum(row["recent"] == ["succeeded"] for row in status(redis.url))
        return {"not succeeded": 10_000 - good, "MB a node": cluster.peak_megabytes()}


def lock_pairs(redis: Redis, peer: str) -> Figures:
    """Two threads are what `#[tokio::main]` gives on two cores."""
    program = RELEASE / "examples/bench_locks" if peer == "solocron" else PEERS / peer

    def rate(tasks: int, threads: int) -> float:
        env = environment({"PORT": redis.port, "TASKS": tasks, "THREADS": threads})
        return float(subprocess.check_output([program], env=env))

    loads = [(1000, 2), (1000, 1), (1, 2)]
    return {f"{tasks} tasks, {threads} threads": rate(tasks, threads) for tasks, threads in loads}
