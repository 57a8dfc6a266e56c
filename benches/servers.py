"""Throwaway stores on loopback, and processes that end with the measurement."""

import asyncio
import contextlib
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parent.parent
RELEASE = ROOT / "target/release"
PEERS = ROOT / "target/peers/release"
SOLOCRON = RELEASE / "solocron"

Argv = Sequence[str | Path]
Handler = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[None]]


def folder(stack: ExitStack) -> Path:
    path = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="solocron-bench-")))
    path.chmod(0o777)
    return path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def environment(settings: Mapping[str, object]) -> dict[str, str]:
    """Next to nothing is inherited, since every variable slows a spawn."""
    variables = {"PATH": os.environ["PATH"], "TZ": "UTC", **settings}
    return {name: str(value) for name, value in variables.items()}


def start(
    stack: ExitStack,
    argv: Argv,
    settings: Mapping[str, object] | None = None,
    stderr: IO[str] | int | None = None,
    user: str | None = None,
) -> subprocess.Popen[str]:
    env = environment(settings or {})
    process = subprocess.Popen(
        argv, env=env, stdout=subprocess.PIPE, stderr=stderr, text=True, user=user, cwd="/"
    )
    stack.callback(process.wait)
    stack.callback(process.kill)
    return process


def wait_for(holds: Callable[[], object], pause: float = 0.005) -> float:
    """Returns the seconds that it took."""
    began = time.monotonic()
    while not holds():
        if time.monotonic() > began + 180:
            raise TimeoutError("gave up waiting")
        time.sleep(pause)
    return time.monotonic() - began


def succeeds(argv: Argv) -> bool:
    return subprocess.run(argv, capture_output=True, check=False).returncode == 0


class Redis:
    def __init__(self, stack: ExitStack) -> None:
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        options = f"--bind 127.0.0.1 --port {self.port} --logfile /dev/null --dir {folder(stack)}"
        start(stack, ["redis-server", *options.split(), "--save", ""])
        wait_for(lambda: succeeds(["redis-cli", "-p", str(self.port), "ping"]))

    def info(self, *names: str) -> float:
        """The sum of these fields of INFO."""
        text = subprocess.check_output(["redis-cli", "-p", str(self.port), "info"], text=True)
        fields = dict(line.split(":", 1) for line in text.splitlines() if ":" in line)
        return sum(float(fields[name]) for name in names)

    def cpu_seconds(self) -> float:
        return self.info("used_cpu_sys", "used_cpu_user")


def postgres(stack: ExitStack) -> str:
    """Starts a server with default settings, and returns its URL."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"), default=None)
    programs = programs or Path(shutil.which("initdb") or "initdb").parent
    data, port = folder(stack) / "data", str(free_port())
    user = "nobody" if os.geteuid() == 0 else None
    start(stack, [programs / "initdb", data, "-U", "bench", "-A", "trust", "-N"], user=user).wait()
    argv: Argv = [programs / "postgres", "-D", data, "-h", "127.0.0.1", "-p", port, "-k", ""]
    server = start(stack, argv, stderr=subprocess.DEVNULL, user=user)
    stack.callback(server.wait)
    stack.callback(server.send_signal, 3)
    wait_for(lambda: succeeds([programs / "pg_isready", "-h", "127.0.0.1", "-p", port]))
    url = f"postgres://bench@127.0.0.1:{port}/postgres"
    # Only a new server has to create its log files, which stalls a commit for some 50 ms each.
    fill = ["-c", "SELECT pg_logical_emit_message(true, '', ''), pg_switch_wal()"]
    subprocess.check_output([programs / "psql", url, *fill * 10, "-c", "CHECKPOINT"])
    return url


def serve(handle: Handler) -> int:
    """The port of a server that lasts as long as this process."""

    async def run() -> None:
        await (await asyncio.start_server(handle, sock=listener, backlog=4096)).serve_forever()

    listener = socket.create_server(("127.0.0.1", 0))
    threading.Thread(target=lambda: asyncio.run(run()), daemon=True).start()
    return int(listener.getsockname()[1])


def delayed(target: int, seconds: float) -> int:
    """The port of a proxy that adds `seconds` to each round trip."""

    async def pipe(reader: asyncio.StreamReader, writer: asyncio.StreamWriter, by: float) -> None:
        loop = asyncio.get_running_loop()
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 20):
                loop.call_later(by, writer.write, data) if by else writer.write(data)
        writer.close()

    async def connect(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.suppress(OSError):
            replies, requests = await asyncio.open_connection("127.0.0.1", target)
            await asyncio.gather(pipe(reader, requests, seconds), pipe(replies, writer, 0))

    return serve(connect)
