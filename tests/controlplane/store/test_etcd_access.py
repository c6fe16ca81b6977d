"""Reaching etcd: several members, IPv6, TLS and logins."""

import ssl

import pytest
import trustme

from controlplane.registry.registration import Registration
from controlplane.store import EtcdSettings, Put, StoreError
from controlplane.workers import State
from tests.harness import Etcd, eventually, free_ports


async def test_a_call_finds_the_one_member_that_is_up_even_on_ipv6(tmp_path, stack, client):
    etcd = stack.enter_context(Etcd(tmp_path, host="::1"))
    dead = [f"localhost:{port}" for port in free_ports(3)]
    assert await client(",".join([*dead, etcd.url])).commit({"k": Put(b"v")})

    with pytest.raises(StoreError) as failure:
        await client(",".join(dead)).get("k")
    assert all(member in str(failure.value) for member in dead)


@pytest.fixture
def pem(tmp_path):
    def save(blob):
        path = tmp_path / f"{len(list(tmp_path.glob('*.pem')))}.pem"
        blob.write_to_path(path)
        return path

    return save


@pytest.mark.parametrize("mutual", [False, True])
async def test_tls_needs_the_right_authority_and_mutual_tls_a_certificate_too(
    tmp_path, stack, client, follow, pem, mutual
):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    ca_cert, cert = pem(authority.cert_pem), pem(issued.cert_chain_pems[0])
    identity = {"cert": cert, "key": pem(issued.private_key_pem)}
    context = ssl.create_default_context(cafile=ca_cert)
    issued.configure_cert(context)
    flags = [f"--cert-file={cert}", f"--key-file={identity['key']}"]
    flags += ["--client-cert-auth", f"--trusted-ca-file={ca_cert}"] * mutual
    etcd = stack.enter_context(Etcd(tmp_path, flags=flags, tls=context))

    follower = await follow(client(etcd.url, ca_cert=ca_cert, **identity if mutual else {}))
    etcd.put("trtllm/w", {"url": "http://w:1", "server_role": "CONTEXT"})
    await follower.sees("w")

    with pytest.raises(StoreError, match="CERTIFICATE_VERIFY_FAILED"):
        await client(etcd.url, ca_cert=pem(trustme.CA().cert_pem), **identity).get("k")
    if mutual:
        with pytest.raises(StoreError):
            await client(etcd.url, ca_cert=ca_cert).get("k")


async def test_registration_and_watch_recover_when_the_token_has_expired(
    tmp_path, stack, client, pem, engine, follow, background
):
    key = pem(trustme.CA(key_type=trustme.KeyType.RSA).private_key_pem)
    tokens = f"--auth-token=jwt,priv-key={key},sign-method=RS256,ttl=2s"
    etcd = stack.enter_context(Etcd(tmp_path, flags=[tokens, "--bcrypt-cost=4"]))
    etcd.enable_auth("sesame")
    store, watching = (client(etcd.url, user="root", password="sesame") for _ in range(2))
    follower = await follow(watching)
    registration = Registration(store, engine.worker("w"), ttl=600)
    background(registration.run())
    await follower.sees("w")

    def a_later_token_has_expired():
        try:
            etcd.revision()
        except AssertionError as refusal:
            return "invalid auth token" in str(refusal)

    etcd.log_in("root", "sesame")
    await eventually(a_later_token_has_expired)
    assert await store.get("trtllm/w")

    etcd.stop()
    etcd.start()
    await registration.set_state(State.DRAINING)
    await eventually(lambda: follower.workers["w"].state is State.DRAINING)


async def test_a_wrong_or_missing_login_is_an_error_and_not_a_silent_watch(etcd, client):
    etcd.enable_auth("sesame")
    with pytest.raises(StoreError, match="authentication failed") as failure:
        await anext(client(etcd.url, user="root", password="barley").watch(["k"]))
    assert "barley" not in str(failure.value)
    with pytest.raises(StoreError, match=r"permission denied|user name is empty"):
        await anext(client(etcd.url).watch(["k"]))


async def test_a_login_is_no_obstacle_once_a_wipe_has_turned_authentication_off(etcd, client):
    assert await client(etcd.url, user="root", password="sesame").commit({"k": Put(b"v")})


def test_members_are_named_in_any_of_the_usual_ways():
    settings = EtcdSettings.parse("etcd://a:1, b,[::1]:2,HTTP://c:3/")
    assert settings.urls == ("http://a:1", "http://b:2379", "http://[::1]:2", "http://c:3")
    assert not settings.tls
