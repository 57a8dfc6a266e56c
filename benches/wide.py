"""Times each command on a list whose jobs have long names and distinct schedules and zones."""

import random
import signal
import subprocess
import time
import urllib.request
from contextlib import ExitStack
from pathlib import Path

from cluster import Cluster, Figures, sleep_until
from servers import SOLOCRON, Redis, folder, free_port, start, wait_for

ZONES = ["UTC", "Europe/Berlin", "America/New_York", "Asia/Kolkata", "Australia/Lord_Howe"]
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


def commands(jobs: int) -> Figures:
    draw = random.Random(jobs).randrange
    schedules = [f"{draw(60)} {draw(24)} {draw(1, 29)} {draw(1, 13)} *" for _ in range(jobs)]
    with ExitStack() as stack:
        url, here, port = Redis(stack).url, folder(stack), free_port()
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

        argv: list[str | Path] = [SOLOCRON, "run", "-c", path, "--listen", f"127.0.0.1:{port}"]
        # The first node waits out the new store, and the second is timed.
        first = start(stack, argv, stderr=stack.enter_context(log.open("w")))
        wait_for(lambda: "INFO ready" in log.read_text())
        first.terminate()
        first.wait()
        node = start(stack, argv, stderr=stack.enter_context(log.open("w")))
        seconds["start-up"] = wait_for(lambda: "INFO ready" in log.read_text())
        job = name(jobs // 2)
        for command in ["status", "nodes"]:
            seconds[command] = timed(command, "-c", path)
        seconds["trigger --wait"] = timed("trigger", job, "--wait", "-c", path)
        for command in ["history", "logs"]:
            seconds[command] = timed(command, job, "-c", path)
        seconds["lock"] = timed("lock", "name", "--lease", "1s", "-c", path, "--", "true")
        for page in ["/api/jobs", "/api/timeline", "/metrics"]:
            seconds[page] = fetched(port, page)
        with path.open("a") as file:
            file.write("[[job]]\nname = 'new'\nschedule = '@reboot'\ncommand = 'true'\n")
        node.send_signal(signal.SIGHUP)
        seconds["reload"] = wait_for(lambda: "new: started" in log.read_text())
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
