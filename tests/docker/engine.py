"""A `docker` program for the backup and restore scripts. It hands its arguments and streams to a Stack."""

import argparse
import json
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

CLIENT = """#!{python} -IS
import json, socket, sys
with socket.socket(socket.AF_UNIX) as engine:
    engine.connect({address!r})
    socket.send_fds(engine, [json.dumps(sys.argv[1:]).encode()], [0, 1, 2])
    sys.exit(engine.recv(1)[0])
"""


def run_script(stack, name, *arguments, status=0):
    """Returns all that the script printed."""
    with tempfile.TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address := f"{folder}/socket")
        listener.listen()
        listener.settimeout(0.05)
        Path(folder, "docker").write_text(CLIENT.format(python=os.path.realpath(sys.executable), address=address))
        Path(folder, "docker").chmod(0o755)
        env, log = {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}, Path(folder, "log")
        with log.open("wb") as out:
            command = [stack.docker / name, *arguments]
            script = subprocess.Popen(command, env=env, cwd=stack.folder, stdout=out, stderr=out)
        while script.poll() is None:
            try:
                client, _ = listener.accept()
            except TimeoutError:
                continue
            with client:
                words, streams, *_ = socket.recv_fds(client, 4096, 3)
                try:
                    client.send(bytes([_compose(stack, json.loads(words), streams)]))
                finally:
                    for stream in streams:
                        os.close(stream)
        assert script.returncode == status, log.read_text()
        return log.read_text()


def _compose(stack, words, streams):
    program, verb, *rest = words
    assert program == "compose"
    if verb in ("stop", "start", "up"):
        names = [word for word in rest if word not in ("--detach", "--wait")]
        (stack.stop if verb == "stop" else stack.up)(*names)
        return 0
    assert verb in ("run", "exec")
    parser = argparse.ArgumentParser()
    parser.add_argument("-T", action="store_true", required=True)  # a terminal would spoil the bytes
    parser.add_argument("--rm", "--no-deps", action="store_true")
    parser.add_argument("--entrypoint")
    parser.add_argument("service")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    given = parser.parse_args(rest)
    start = [] if verb == "exec" else [given.entrypoint] if given.entrypoint else stack.entrypoint(given.service)
    stdin, stdout, stderr = streams
    return stack.popen(given.service, [*start, *given.command], stdin=stdin, stdout=stdout, stderr=stderr).wait()
