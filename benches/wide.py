"""Times each command on a list whose jobs have long names and distinct schedules and zones."""

import random
import shutil
import signal
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from cluster import Cluster, Figures, sleep_until
from servers import SOLOCRON, Argv, Redis, delayed, folder, free_port, start, wait_for

ZONES = ["UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata", "Australia/Lord_Howe"]
HISTORY = 100
TOKEN = "only-for-this-benchmark"


def name(number: int) -> str:
    return f"tenants/{number:06}/nightly-reconciliation-of-the-general-ledger"


def timed(*arguments: str | Path) -> float:
    began = time.monotonic()
    subprocess.run([SOLOCRON, *arguments], check=True, capture_output=True)
    return time.monotonic() - began


def fetched(port: int, path: str) -> float:
    headers = {"authorization": f"Bearer {TOKEN}"}
    request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", headers=headers)
    began = time.monotonic()
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        response.read()
    return time.monotonic() - began


def await_line(log: Path, text: str) -> float:
    return wait_for(lambda: text in log.read_text())


def commands(jobs: int, nodes: int = 1, delay: float = 0) -> Figures:
    draw = random.Random(jobs).randrange
    schedules = [f"{draw(60)} {draw(24)} {draw(1, 29)} {draw(1, 13)} *" for _ in range(jobs)]
    with ExitStack() as stack:
        redis, here, port = Redis(stack), folder(stack), free_port()
        url = f"redis://127.0.0.1:{delayed(redis.port, delay)}" if delay else redis.url
        path, crontab, log = here / "jobs.toml", here / "crontab", here / "log"
        path.write_text(
            f"store = '{url}'\nnamespace = 'bench'\ntoken = '{TOKEN}'\ndefaults.lease = '2s'\n"
            + "".join(
                f"[[job]]\nname = '{name(number)}'\nschedule = '{schedule}'\n"
                f"timezone = '{ZONES[number % len(ZONES)]}'\ncommand = 'echo {number}'\n"
                for number, schedule in enumerate(schedules)
            )
        )
        crontab.write_text("".join(f"{s} /opt/run {name(n)}\n" for n, s in enumerate(schedules)))
        seconds = {"check": timed("check", "-c", path), "import": timed("import", crontab)}

        # A copy, so that only the timed node reloads.
        own_list = Path(shutil.copy(path, here / "own.toml"))
        argv: Argv = [SOLOCRON, "run", "-c", own_list, "--listen", f"127.0.0.1:{port}"]
        # The first node waits out the new store, and the second is timed.
        first = start(stack, argv, stderr=stack.enter_context(log.open("w")))
        await_line(log, "INFO ready")
        first.terminate()
        first.wait()
        for other in [here / f"log{number}" for number in range(1, nodes)]:
            start(stack, [SOLOCRON, "run", "-c", path], stderr=stack.enter_context(other.open("w")))
            await_line(other, "INFO ready")
        node = start(stack, argv, stderr=stack.enter_context(log.open("w")))
        seconds["start-up"] = await_line(log, "INFO ready")
        job = name(jobs // 2)
        for command in ["status", "nodes"]:
            seconds[command] = timed(command, "-c", path)
        for _ in range(HISTORY):
            timed("trigger", job, "--store", url, "--namespace", "bench")
        seconds["trigger"] = timed("trigger", job, "-c", path)
        time.sleep(3)
        seconds["trigger --wait"] = timed("trigger", job, "--wait", "-c", path)
        seconds["history"] = timed("history", job, "-n", str(HISTORY), "-c", path)
        seconds["logs"] = timed("logs", job, "-c", path)
        seconds["lock"] = timed("lock", "name", "--lease", "1s", "-c", path, "--", "true")
        for page in ["/api/jobs", "/api/timeline", "/metrics"]:
            seconds[page] = fetched(port, page)
        with own_list.open("a") as file:
            file.write("[[job]]\nname = 'new'\nschedule = '@reboot'\ncommand = 'true'\n")
        node.send_signal(signal.SIGHUP)
        seconds["reload"] = await_line(log, "new: started")
    return {f"{what} ms": taken * 1000 for what, taken in seconds.items()}


def catch_up(jobs: int) -> Figures:
    """From a node's start until it has run every job that came due while no node was up."""
    with ExitStack() as stack:
        redis, due = Redis(stack), int(time.time()) + 6 + jobs // 20_000
        cron = time.strftime("%S %M %H %d %m *", time.gmtime(due))
        settings = {"PORT": redis.port, "JOBS": jobs, "CRON": cron, "LEASE_MS": 2000}
        if Cluster(stack, "solocron", settings, nodes=1).stop():
            raise RuntimeError("the first node was still up at the tick")
        sleep_until(due + 1)
        began, cluster = time.time(), Cluster(stack, "solocron", settings, nodes=1)
        time.sleep(1)
        starts = cluster.stop()
    return {
        "ms": max(row[3] for row in starts) / 1000 - began * 1000,
        "missed": jobs - len({row[1] for row in starts}),
    }
