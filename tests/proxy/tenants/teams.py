"""A cluster with two replicas and a policy, and the commands of its operator."""

import itertools
import json
from dataclasses import replace

import yaml
from click.testing import CliRunner

from muster.cli import main
from tests.harness import Cluster, Proxy, wait_until

OPERATOR = "the-flags-key"


def command(cluster: Cluster, *arguments, status=0):
    result = CliRunner().invoke(main, [*map(str, arguments), "--etcd", cluster.etcd.url])
    assert result.exit_code == status, (result.output, result.exception)
    return result


def new_key(cluster: Cluster, tenant: str, *flags) -> str:
    return command(cluster, "keys", "create", tenant, *flags).stdout.split()[-1]


def with_key(proxy: Proxy, key: str) -> Proxy:
    return replace(proxy, headers={"authorization": f"Bearer {key}"})


def await_status(proxy: Proxy, status: int):
    wait_until(lambda: proxy.get("/v1/models").status_code == status, f"the status {status}")


class Teams:
    def __init__(self, cluster: Cluster):
        self.cluster = cluster
        self.log = cluster.logs / "access.log"
        flags = ("--api-key", OPERATOR, "--access-log", self.log, "--ttft-target", 30)
        self.proxies = [cluster.add_proxy(*flags, "--wait-for-worker", 0.5) for _ in range(2)]
        for proxy in self.proxies:
            proxy.headers = {"authorization": f"Bearer {OPERATOR}"}
        self.policy = {"tenants": {}, "models": {}}
        self._serial = itertools.count()

    def tenant(self, **settings) -> list[Proxy]:
        """Both replicas, as a new tenant sees them. Its name is then `latest`."""
        self.latest = f"team-{next(self._serial)}"
        self.policy["tenants"][self.latest] = settings
        self.apply()
        key = new_key(self.cluster, self.latest)
        theirs = [with_key(proxy, key) for proxy in self.proxies]
        for proxy in theirs:
            await_status(proxy, 200)  # A replica that has the key has the policy before it.
        return theirs

    def lines(self) -> list[dict]:
        """The access log's, for the latest tenant's requests to generate."""
        whole, _, _ = self.log.read_text().rpartition("\n")
        lines = map(json.loads, whole.splitlines())
        return [n for n in lines if n["tenant"] == self.latest and n["method"] == "POST"]

    def apply(self):
        path = self.cluster.logs / "policy.yaml"
        path.write_text(yaml.safe_dump(self.policy))
        command(self.cluster, "apply", path)
