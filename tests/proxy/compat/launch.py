"""Proxies started the way that users of other routers start them, and workers that act stock."""

import json
from itertools import chain

import yaml

from tests.harness import free_port, muster, wait_until
from tests.harness.handles import Proxy, Service


class Launcher:
    def __init__(self, spawn, folder):
        self._spawn = spawn
        self._folder = folder

    def file(self, **keys):
        path = self._folder / f"config-{len(list(self._folder.glob('*.yaml')))}.yaml"
        path.write_text(yaml.safe_dump(keys))
        return path

    def start(self, *flags, port, prefix=()) -> Proxy:
        """Does not wait. `port` is where the flags or the files make it listen."""
        admin_port = free_port()
        quick = ("--shutdown-delay", 0, "--probe-interval", 0.2)
        command = muster("proxy", "--admin-port", admin_port, *quick, *flags)
        process = self._spawn([*prefix, *command], name="proxy")
        admin = Service(f"http://127.0.0.1:{admin_port}", process)
        return Proxy(f"http://127.0.0.1:{port}", process, admin=admin)

    def from_file(self, *flags, prefix=(), **keys) -> Proxy:
        """A proxy that listens, though it may not be ready."""
        port = keys.setdefault("port", free_port())
        return _listening(self.start("-c", self.file(**keys), *flags, port=port, prefix=prefix))

    def from_flags(self, *flags) -> Proxy:
        port = free_port()
        return _listening(self.start("--port", port, *flags, port=port))


def address(worker):
    return worker.url.removeprefix("http://")


def sections(contexts, generations, **shared):
    return {
        f"{role}_servers": {"num_instances": len(pool), "urls": [*map(address, pool)], **shared}
        for role, pool in {"context": contexts, "generation": generations}.items()
    }


def stock_record(worker):
    """The key and value of the metadata-server scheme."""
    value = {"model": "simulated", "server_role": worker.record["server_role"], "url": worker.url}
    return f"trtllm/node-{worker.port}-1772360130123", value


def cluster_record(worker, name=""):
    """The key and value of the `disagg_cluster` scheme."""
    role = worker.record["server_role"]
    worker_id = f"{role}-{address(worker)}-1772360130123-4711-042"
    value = {"worker_id": worker_id, "host": "127.0.0.1", "port": worker.port}
    value["role"] = int(role == "GENERATION")
    return f"/trtllm-disagg/{name}/workers/{worker_id}", json.dumps(value)


def wait_for_addresses(proxy, *workers):
    """Until the proxy routes to these and no others."""

    def listed():
        lists = proxy.get("/cluster_info").json()["server_lists"]
        found = sorted(chain.from_iterable(lists.values()))
        assert found == sorted(map(address, workers)), found
        return True

    wait_until(listed)


def _listening(proxy):
    proxy.process.wait_until(lambda: proxy.get("/health"))
    return proxy
