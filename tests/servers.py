"""Real nats-servers on loopback. JETFARM_NATS_SERVER names the program."""

import asyncio
import inspect
import os
import signal
import socket
import subprocess
import time

from jetfarm.cli.nats_binary import find_nats_server

WAIT_S = 60
_given_ports = set()


def free_port():
    """Below the range of outgoing connections, one of which could otherwise take it while its server is down."""
    first = 10_000 + int(os.environ.get("PYTEST_XDIST_WORKER", "gw5")[2:]) % 6 * 3700  # parallel tests keep apart
    start = time.time_ns() // 1000
    for port in (first + (start + step) % 3700 for step in range(3700)):
        if port not in _given_ports:
            try:
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            _given_ports.add(port)
            return port
    raise RuntimeError("no free port")


async def until(condition, timeout_s=WAIT_S):
    """The first true value of a state that sends no signal of its own. The timeout only bounds a failure."""
    deadline_s = time.monotonic() + timeout_s
    while True:
        asked_s = time.monotonic()
        value = condition()
        spent_s = time.monotonic() - asked_s  # one that starts a process must leave the cores to what it waits for
        if value := await value if inspect.isawaitable(value) else value:
            return value
        assert time.monotonic() < deadline_s, f"still false: {inspect.getsource(condition).strip()}"
        await asyncio.sleep(min(max(spent_s, 0.02), 1))


class NatsServer:
    def __init__(self, folder, config="", disk="1024GB"):
        self.disk = disk
        self.folder = folder
        self.port = free_port()
        self.url = f"nats://127.0.0.1:{self.port}"
        self.config = config
        self.process = None

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        self.folder.mkdir(parents=True, exist_ok=True)
        path = self.folder / "nats.conf"
        limits = f"jetstream {{ max_file_store: {self.disk} }}"
        path.write_text(f'listen: "127.0.0.1:{self.port}"\n{limits}\n{self.config}\n')
        command = [find_nats_server(), "-c", path, "-sd", self.folder, "-l", self.folder / "nats.log"]
        self.process = subprocess.Popen(command, cwd=self.folder)
        deadline_s = time.monotonic() + WAIT_S
        while self.process.poll() is None and time.monotonic() < deadline_s:
            try:
                socket.create_connection(("127.0.0.1", self.port)).close()
                return
            except OSError:
                time.sleep(0.01)
        raise RuntimeError(f"nats-server did not start; see {self.folder}")

    def kill(self, number=signal.SIGKILL):
        if self.process:
            self.process.send_signal(number)
            self.process.wait()
            self.process = None
