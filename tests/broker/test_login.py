import base64
import json
import os

import nkeys
import pytest

import jetfarm
from tests.deployment import Deployment
from tests.rig import MODEL
from tests.servers import NatsServer


def new_key(prefix):
    return nkeys.from_seed(nkeys.encode_seed(os.urandom(32), prefix))


def token(issuer, subject, **claims):
    def encoded(data):
        return base64.urlsafe_b64encode(data).rstrip(b"=")

    fields = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "nats": {"version": 2, **claims}}
    signed = b".".join(encoded(json.dumps(part).encode()) for part in ({"typ": "JWT", "alg": "ed25519-nkey"}, fields))
    return (signed + b"." + encoded(issuer.sign(signed))).decode()


def by_token(_):
    return "authorization {token: s3cret}", {"token": "s3cret"}


def by_nkey(folder):
    user = new_key(nkeys.PREFIX_BYTE_USER)
    (folder / "user.nk").write_bytes(user.seed + b"\n")
    return f"authorization {{users: [{{nkey: {user.public_key.decode()}}}]}}", {"nkey_seed": str(folder / "user.nk")}


def by_credentials(folder):
    operator, user = new_key(nkeys.PREFIX_BYTE_OPERATOR), new_key(nkeys.PREFIX_BYTE_USER)
    system, account = new_key(nkeys.PREFIX_BYTE_ACCOUNT), new_key(nkeys.PREFIX_BYTE_ACCOUNT)
    unlimited = dict.fromkeys(("subs", "data", "payload"), -1)
    limits = unlimited | dict.fromkeys(("conn", "mem_storage", "disk_storage", "streams", "consumer"), -1)
    (folder / "user.creds").write_text(
        f"-----BEGIN NATS USER JWT-----\n{token(account, user, type='user', **unlimited)}\n"
        f"------END NATS USER JWT------\n\n-----BEGIN USER NKEY SEED-----\n{user.seed.decode()}\n"
        "------END USER NKEY SEED------\n"
    )
    preload = {
        system.public_key.decode(): token(operator, system, type="account"),
        account.public_key.decode(): token(operator, account, type="account", limits=limits),
    }
    config = f"""
        operator: {token(operator, operator, type="operator")}
        system_account: {system.public_key.decode()}
        resolver: MEMORY
        resolver_preload: {json.dumps(preload)}
    """
    return config, {"credentials": str(folder / "user.creds")}


@pytest.mark.parametrize("make_login", [by_token, by_nkey, by_credentials])
async def test_every_role_and_the_sdk_log_in(tmp_path, make_login):
    config, login = make_login(tmp_path)
    with NatsServer(tmp_path / "nats", config) as server:
        async with Deployment(tmp_path, server.url, f"sqlite:///{tmp_path / 'bills.db'}") as farm:
            await farm.start(nats=login)
            await (await (await farm.client(**login)).submit(model=MODEL, prompt="x")).result()
            assert len(await farm.bills()) == 1
            with pytest.raises(jetfarm.BrokerUnavailable, match=r"(?i)authorization"):
                await farm.client()


@pytest.mark.parametrize("setting", ["nkey_seed", "credentials", "tls_ca", "tls_cert"])
@pytest.mark.parametrize(("text", "cause"), [("junk\n", "must hold"), (None, "No such file")])
async def test_a_bad_file_is_named_with_its_setting(nats_server, tmp_path, setting, text, cause):
    if text:
        (tmp_path / "file").write_text(text)
    with pytest.raises(jetfarm.JetfarmError, match=f"/file .*{setting}.*{cause}"):
        await jetfarm.connect(nats_server.url, **{setting: str(tmp_path / "file")})
