"""Whatever happens to etcd, the cluster stays closed to strangers and open to its tenants."""

import time

import msgspec

from controlplane.store import Changes, Entry, keys
from controlplane.tenancy import records
from controlplane.tenancy.ledger import Ledger
from controlplane.tenancy.policy import Policy
from controlplane.tenancy.records import KeyRecord, Manifest, PolicyRecord
from proxy.tenants import directory
from tests.harness import wait_until
from tests.proxy.tenants.teams import await_status, command, new_key, with_key


def test_keys_outlast_a_wipe_and_an_old_backup(cluster, tmp_path):
    etcd, worker = cluster.etcd, cluster.add_worker("aggregated", agent=True)
    first = cluster.add_proxy()
    assert first.complete(priority=0).is_success
    assert "priority" in worker.stats()["requests"][-1]["body"]  # While there are no tenants.
    (policy := tmp_path / "p.yaml").write_text("models: {simulated: {aliases: [old]}}")
    command(cluster, "apply", policy)
    kept, revoked = new_key(cluster, "a"), new_key(cluster, "b")
    backup = etcd.items(keys.TENANCY)
    policy.write_text("models: {simulated: {aliases: [new]}}")
    command(cluster, "apply", policy)
    command(cluster, "keys", "revoke", revoked)
    await_status(with_key(first, kept), 200)
    wait_until(lambda: "revoked" in with_key(first, revoked).complete().text)
    current = etcd.items(keys.TENANCY)

    def answers(proxy):
        return [with_key(proxy, key).complete().status_code for key in (kept, revoked, "none")]

    # The only replica that knows anything sleeps through the wipe. The agent has the manifest.
    first.process.freeze()
    etcd.wipe()
    wait_until(lambda: etcd.get(worker.key))
    second = cluster.add_proxy()
    assert answers(second) == [503] * 3
    assert second.get("/health").status_code == 503
    first.process.thaw()
    assert answers(first) == [200, 401, 401]
    wait_until(lambda: answers(second) == [200, 401, 401])

    etcd.delete_prefix(keys.TENANCY + "revoked")
    for key, value in backup.items():
        etcd.put(key, value)
    assert answers(first) == answers(second) == [200, 401, 401]
    wait_until(lambda: etcd.items(keys.TENANCY) == current)

    command(cluster, "keys", "revoke", kept)
    wait_until(lambda: answers(first) == answers(second) == [401] * 3)


def test_a_monitor_restores_them_for_a_proxy_that_starts_while_etcd_is_down(cluster):
    key, monitor = new_key(cluster, "a"), cluster.add_monitor()
    wait_until(lambda: monitor.get("/health").json()["leading"])
    proxy = cluster.add_proxy()
    proxy.process.kill()
    cluster.etcd.stop()
    proxy.process.start()
    await_status(proxy, 503)
    assert with_key(proxy, key).get("/v1/models").status_code == 503
    monitor.process.freeze()
    cluster.etcd.wipe()
    monitor.process.thaw()
    await_status(proxy, 401)
    await_status(with_key(proxy, key), 200)


def test_a_new_proxy_with_a_list_of_workers_waits_for_the_keys_after_a_wipe(cluster):
    key, worker = new_key(cluster, "a"), cluster.add_worker("aggregated")
    old, new = cluster.add_proxy(), cluster.add_proxy("--worker-urls", worker.url)
    new.process.kill()
    old.process.freeze()
    cluster.etcd.wipe()
    new.process.start()
    wait_until(lambda: cluster.etcd.items(keys.REPLICAS))
    time.sleep(0.5)  # The old one's pause between two tries.
    assert not cluster.etcd.items(keys.WORKERS)
    old.process.thaw()
    wait_until(lambda: with_key(new, key).complete().is_success)
    assert new.complete().status_code == 401


def reason_after(stored: dict[str, msgspec.Struct | bytes]):
    values = {k: v if isinstance(v, bytes) else records.encode(v) for k, v in stored.items()}
    ledger, known = Ledger(), directory.Directory((), lambda _: None, logs_usage=False)
    ledger.apply(Changes(1, {k: Entry(v, 0, 1) for k, v in values.items()}, complete=True))
    known.apply(ledger)
    return known.unready_reason(), known.needs_key


def test_a_replica_waits_for_what_the_manifest_promises(monkeypatch):
    key = {keys.API_KEYS + "0": KeyRecord(tenant="a", created=0)}
    old = {keys.POLICY: PolicyRecord(serial=1, salt_secret="", policy=Policy())}
    assert reason_after({}) == reason_after(old) == (None, False)
    assert reason_after({keys.API_KEYS + "0": b"garbage"}) == (None, True)
    assert "schema is 2" in reason_after({keys.POLICY: b'{"schema": 2}'})[0]
    assert "restored" in reason_after(key | {keys.MANIFEST: Manifest(0, 1, 1)})[0]
    monkeypatch.setattr(directory, "RESTORE_SECONDS", 0)
    assert reason_after({keys.MANIFEST: Manifest(0, 2, 0)}) == (None, True)
    assert "lost" in reason_after(old | {keys.MANIFEST: Manifest(policy=2)})[0]
