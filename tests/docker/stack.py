"""The compose file's services as plain processes, with its own commands, variables, mounts and health checks.

An address becomes a free port on loopback, and a mount a folder. The programs of our images come from JETFARM_IMAGES,
where `images.py` has built them, or else from this Python's environment. Grafana is not run.
"""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psycopg
import yaml

from jetfarm.cli.nats_binary import find_nats_server
from tests.docker.images import PREFIX, Dockerfile
from tests.docker.tools import compose_config, copy_of_docker, output_of, tool
from tests.postgres import find_binaries
from tests.servers import WAIT_S, free_port

PASSED_ON = ("HF_", "SSL_", "REQUESTS_", "HOME", "XDG_", "HTTP_", "HTTPS_", "NO_PROXY", "http_", "https_", "no_proxy")


class Stack:
    def __init__(self, folder, postgres):
        self.folder = folder
        self.docker = copy_of_docker(folder)
        output_of(self.docker / "make-passwords")
        self.services = compose_config(self.docker)["services"]
        del self.services["grafana"]
        self.processes = {}
        self._postgres = postgres
        self._ports = {("postgres", "5432"): postgres.port}
        self._admin_url = postgres.new_database()
        self._admin = None
        self._programs = {"nats": find_nats_server().parent, "postgres": find_binaries()}
        self._prometheus = tool("prometheus")
        with (self.docker / "config" / "farm.toml").open("a") as config:
            config.write("\n[streams]\nack_wait_s = 3\n[worker]\nkv_cache_mb = 128\n")  # only to save time

    def address(self, name, port):
        key = (name, str(port))
        self._ports[key] = self._ports.get(key) or free_port()
        return f"127.0.0.1:{self._ports[key]}"

    def local(self, name, text):
        """The text as it must read outside the service's container."""

        def address(match):
            return self.address(name if match[1][0].isdigit() else match[1], match[2])

        text = re.sub(rf"\b(0\.0\.0\.0|127\.0\.0\.1|{'|'.join(self.services)}):(\d{{4}})\b", address, text)
        text = re.sub(r"(?<=port=)\d+", lambda match: self.address(name, match[0]).partition(":")[2], text)
        for mount in self.services[name].get("volumes", ()):
            text = re.sub(rf"(?<![\w/]){mount['target']}\b", str(self._source(name, mount)), text)
        return text.replace("0.0.0.0", "127.0.0.1")

    def _source(self, name, mount):
        if mount["type"] == "volume":
            (self.folder / mount["source"]).mkdir(exist_ok=True)
            return self.folder / mount["source"]
        return self.folder / "nats.conf" if name == "nats" else mount["source"]

    def _dockerfile(self, name):
        build = self.services[name].get("build")
        return build and Dockerfile(Path(build["context"], build["dockerfile"]))

    def environment(self, name):
        programs, given = self._programs.get(name, Path(sys.executable).parent), self.services[name].get("environment")
        if (dockerfile := self._dockerfile(name)) and (images := os.environ.get("JETFARM_IMAGES")):
            programs = Path(images, dockerfile.name, PREFIX, "bin")
            assert (programs / "jetfarm").exists()
        env = {key: value for key, value in os.environ.items() if key.startswith(PASSED_ON)}
        env |= {key: self.local(name, value) for key, value in (given or {}).items() if value is not None}
        if name == "postgres":  # in its container, clients use a socket that asks for no password
            env |= {"PGHOST": "127.0.0.1", "PGPORT": str(self._postgres.port), "PGPASSWORD": env["POSTGRES_PASSWORD"]}
        if name == "worker":
            env["PYTHONPATH"] = str(Path(__file__).with_name("card"))
        return env | {"PATH": f"{programs}{os.pathsep}{os.environ['PATH']}"}

    def popen(self, name, command, **streams):
        command = [self.local(name, word) for word in command]
        return subprocess.Popen(command, env=self.environment(name), cwd=self.folder, **streams)

    def entrypoint(self, name):
        dockerfile = self._dockerfile(name)
        return dockerfile.entrypoint if dockerfile else [self._prometheus] if name == "prometheus" else []

    def run(self, name, *arguments, status=0):
        command = [*self.entrypoint(name), *arguments]
        return output_of(*command, status=status, env=self.environment(name), cwd=self.folder)

    def up(self, *names):
        """As `up --wait`."""
        names = names or sorted(self.services, key=lambda name: name != "worker")  # the slowest first
        for name in names:
            self.start(name)
        for name in names:
            self.wait(name)

    def start(self, name):
        if name in self.processes:
            return
        for needed in self.services[name].get("depends_on", ()):
            self.up(needed)
        if name == "postgres":
            self._create_database()
            return
        if name == "nats":
            (self.folder / "nats.conf").write_text(self.local(name, (self.docker / "nats.conf").read_text()))
        if name == "prometheus":
            self._resolve_targets()
        with self._log(name).open("wb") as log:
            command = [*self.entrypoint(name), *self.services[name]["command"]]
            self.processes[name] = self.popen(name, command, stdin=subprocess.DEVNULL, stdout=log, stderr=log)

    def _log(self, name):
        return self.folder / f"{name}.log"

    def _create_database(self):
        """What the image's entrypoint does."""
        env = self.services["postgres"]["environment"]
        if not self._admin:
            self._admin = psycopg.connect(self._admin_url, autocommit=True)
            self._admin.execute(f"ALTER ROLE {env['POSTGRES_USER']} PASSWORD '{env['POSTGRES_PASSWORD']}'")
        if not self._admin.execute("SELECT 1 FROM pg_database WHERE datname = %s", [env["POSTGRES_DB"]]).rowcount:
            self._admin.execute(f"CREATE DATABASE {env['POSTGRES_DB']}")

    def _resolve_targets(self):
        """What Docker's DNS would answer. Scrapes also come faster."""
        path = self.docker / "prometheus" / "prometheus.yml"
        config = yaml.safe_load(path.read_text())
        config["global"] = {"scrape_interval": "500ms", "evaluation_interval": "500ms"}
        for job in config["scrape_configs"]:
            for found in job.pop("dns_sd_configs", ()):
                job["static_configs"] = [{"targets": [self.address(name, found["port"]) for name in found["names"]]}]
        path.write_text(yaml.safe_dump(config))

    def is_healthy(self, name):
        own = self.services[name].get("healthcheck")
        command = own["test"][1:] if own else self._dockerfile(name).health_check
        if command[0] == "wget":
            tool("wget")
        return not self.popen(name, command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait(WAIT_S)

    def wait(self, name):
        process, deadline_s = self.processes.get(name), time.monotonic() + 3 * WAIT_S
        if self.services[name]["restart"] == "no":
            assert process.wait(WAIT_S) == 0, self._log(name).read_text()
            return
        # A role's check starts a Python, so it is left until the role says that it will pass.
        while (self._dockerfile(name) and "ready\n" not in self._log(name).read_text()) or not self.is_healthy(name):
            assert time.monotonic() < deadline_s, self._log(name).read_text()
            assert not process or process.poll() is None, self._log(name).read_text()
            time.sleep(0.05)

    def stop(self, *names):
        """Each must end by itself on SIGTERM."""
        stopping = {name: self.processes.pop(name) for name in names if name in self.processes}
        for process in stopping.values():
            process.send_signal(signal.SIGTERM)
        for name, process in stopping.items():
            try:
                assert process.wait(WAIT_S) == 0 or name == "nats", self._log(name).read_text()  # 2.9 exits with 1
            finally:
                process.kill()

    def kill(self, *names):
        for process in (self.processes.pop(name) for name in names if name in self.processes):
            process.kill()
            process.wait()

    def remove_volume(self, name):
        if name == "database":
            self._admin.execute(f"DROP DATABASE {self.services['postgres']['environment']['POSTGRES_DB']} WITH (FORCE)")
        else:
            shutil.rmtree(self.folder / name)

    def close(self):
        self.kill(*self.processes)
        if self._admin:
            self._admin.close()
