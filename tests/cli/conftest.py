import os
import signal
import subprocess
import sys

import psutil
import pytest

from tests.workers.engines.tiny import save_tiny_model


class Cli:
    """Commands in a home of their own, as a user would type them."""

    def __init__(self, folder):
        self.folder = folder
        self.home = folder / "my home"
        path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
        self.env = os.environ | {"JETFARM_HOME": str(self.home), "PATH": path}
        self._started = []

    def start(self, *arguments):
        return self.spawn(sys.executable, "-m", "jetfarm", *arguments)

    def spawn(self, *command):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        self._started.append(
            subprocess.Popen(list(map(str, command)), env=self.env, cwd=self.folder, start_new_session=True, **pipes)
        )
        return self._started[-1]

    def __call__(self, *arguments, status=0):
        return self.finish(self.start(*arguments), status)

    def finish(self, process, status=0):
        out, err = process.communicate(timeout=240)
        assert "Traceback" not in err, err
        assert process.returncode == status, err
        return subprocess.CompletedProcess(process.args, status, out, err)

    def up(self, *arguments):
        process = self.start("up", "--port=0", "--nats-port=0", *arguments)
        assert process.stdout.readline() == "ready\n", process.stderr.read()
        process.log = ""
        while not (line := process.stderr.readline()).startswith("NATS is at"):
            assert line, process.log
            process.log += line
        words = line.split()
        process.nats, process.http = words[3].rstrip(","), words[-1].rstrip(".")
        return process

    def roles(self, farm, name):
        """A child that ends while we look, as `nats-server --version` does, has no command line."""
        found = psutil.process_iter(["ppid", "cmdline"], ad_value=[])
        return [each for each in found if each.info["ppid"] == farm.pid and name in each.info["cmdline"]]

    def processes(self):
        """Every live process of this home."""
        found = psutil.process_iter(["environ", "status"])
        live = (process for process in found if process.info["status"] != psutil.STATUS_ZOMBIE)
        return [process for process in live if (process.info["environ"] or {}).get("JETFARM_HOME") == str(self.home)]

    def close(self):
        for process in self._started:
            if process.poll() is None:
                process.send_signal(signal.SIGINT)
            process.communicate()


@pytest.fixture
def cli(tmp_path):
    commands = Cli(tmp_path)
    yield commands
    commands.close()


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("tiny model"))


@pytest.fixture(scope="module")
def standing(tmp_path_factory, tiny_model):
    """`jetfarm up` on a tiny model with prices, shared by a module's tests."""
    commands = Cli(tmp_path_factory.mktemp("standing"))
    config = commands.folder / "farm.toml"
    config.write_text(f'[models."{tiny_model}"]\ninput_price = 1\noutput_price = "2.5"\n')
    commands.farm = commands.up("--model", tiny_model, "--config", config, "--dtype", "float32")
    yield commands
    commands.close()
