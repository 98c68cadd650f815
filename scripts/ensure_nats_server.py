"""Make sure that jetfarm finds a nats-server: the machine's own, else Debian's or Homebrew's."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from jetfarm.cli.nats_binary import VARIABLE, cached_nats_server, find_nats_server
from jetfarm.errors import JetfarmError


def fetch() -> None:
    """Try each package manager. Whether one succeeded is for `find_nats_server` to say."""
    if shutil.which("apt-get"):
        print(f"Unpacking nats-server from its Debian package into {cached_nats_server().parent}", flush=True)
        script = Path(__file__).with_name("fetch-debian-file")
        if subprocess.call([script, "nats-server", "nats-server", cached_nats_server()]) == 0:
            return
    if shutil.which("brew"):
        subprocess.call(["brew", "install", "nats-server"])


def main() -> None:
    try:
        find_nats_server()
    except JetfarmError:
        if os.environ.get(VARIABLE):
            raise
        fetch()
        find_nats_server()


if __name__ == "__main__":
    try:
        main()
    except JetfarmError as error:
        sys.exit(str(error))
