"""Looking at an agent from outside."""

import json

from prometheus_client.parser import text_string_to_metric_families

from tests.harness import wait_until


def metric(agent, name):
    families = text_string_to_metric_families(agent.get("/metrics").raise_for_status().text)
    samples = {sample.name: sample.value for family in families for sample in family.samples}
    return samples[f"muster_agent_{name}"]


def waiting_for(worker):
    return worker.agent.get("/drain").json()["waiting_for"]


def records_at(etcd, url):
    """By worker id."""
    found = {key.removeprefix("trtllm/"): json.loads(v) for key, v in etcd.items("trtllm/").items()}
    return {worker_id: record for worker_id, record in found.items() if record["url"] == url}


def registered(etcd, url, *, other_than=None):
    """Wait for a record for this address, and return it with its id."""

    def find():
        found = records_at(etcd, url).items()
        return next((record | {"id": id_} for id_, record in found if id_ != other_than), None)

    return wait_until(find, f"a worker at {url}")


def evict(etcd, worker_id, reason):
    """Do as a monitor would."""
    notice = {"key": f"trtllm/{worker_id}", "record": "{}", "reason": reason, "time": 0}
    etcd.put(f"muster/evicted/{worker_id}", notice)
    etcd.delete(f"trtllm/{worker_id}")


def eviction_reason(etcd, worker_id):
    return json.loads(wait_until(lambda: etcd.get(f"muster/evicted/{worker_id}")))["reason"]
