import subprocess

import pytest

from jetfarm.cli import nats_binary
from jetfarm.cli.nats_binary import VARIABLE, cached_nats_server, find_nats_server
from jetfarm.errors import JetfarmError


@pytest.fixture
def places(tmp_path, monkeypatch):
    """A machine with no server, and the places where one may lie, in order."""
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path / "path"))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(nats_binary, "SYSTEM_FOLDER", str(tmp_path / "sbin"))
    return [tmp_path / "path" / "nats-server", tmp_path / "sbin" / "nats-server", cached_nats_server()]


def install(path, says="nats-server: v2.9.10"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\necho '{says}'\n")
    path.chmod(0o755)
    return path


def test_the_real_server_is_found():
    assert "--jetstream" in subprocess.check_output([find_nats_server(), "--help"], text=True)


def test_the_variable_comes_first_then_path_then_the_system_then_the_cache(places, tmp_path, monkeypatch):
    for place in reversed(places):
        assert install(place) == find_nats_server()
    monkeypatch.setenv(VARIABLE, str(install(tmp_path / "mine")))
    assert find_nats_server() == tmp_path / "mine"


@pytest.mark.usefixtures("places")
def test_without_a_server_the_error_says_how_to_install_one():
    with pytest.raises(JetfarmError, match=r"(?s)not installed.*apt-get install nats-server.*brew install"):
        find_nats_server()


@pytest.mark.parametrize("version", ["2.10.0", "2.12.1-RC.2", "3.0.0"])
def test_newer_servers_are_accepted(places, version):
    assert install(places[0], f"nats-server: v{version}") == find_nats_server()


@pytest.mark.parametrize(
    ("says", "cause"),
    [
        ("nats-server: v2.9.9", "is version 2.9.9, and jetfarm needs 2.9.10"),
        ("nats-server version 2.1.0", "is version 2.1.0"),
        ("Python 3.11.7", "does not report"),
    ],
)
def test_an_unusable_server_is_refused_and_a_later_one_serves(places, says, cause):
    install(places[0], says)
    with pytest.raises(JetfarmError, match=cause):
        find_nats_server()
    assert install(places[2]) == find_nats_server()


def test_a_wrong_variable_is_an_error_even_with_a_server_on_path(places, tmp_path, monkeypatch):
    install(places[0])
    monkeypatch.setenv(VARIABLE, str(tmp_path / "missing"))
    with pytest.raises(JetfarmError, match=f"{VARIABLE} names .*missing, which cannot be run"):
        find_nats_server()
