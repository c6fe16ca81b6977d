"""A replica's first seconds."""

import socket

from tests.harness import Service, free_ports, muster
from tests.harness.ports import is_listening


def test_the_admin_port_says_ready_only_once_the_public_port_listens(cluster, spawn):
    cluster.add_worker("aggregated")
    port, admin_port = free_ports(2)
    # The replica puts off listening for as long as it asks this worker for its model's name.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        host, silent_port = silent.getsockname()
        record = {"worker_id": "silent", "host": host, "port": silent_port, "role": 0}
        cluster.etcd.put("/trtllm-disagg/stock/workers/silent", record)
        ports = "--port", port, "--admin-port", admin_port
        proxy = spawn(muster("proxy", "--etcd", cluster.etcd.url, "--cluster-name=stock", *ports))
        Service(f"http://127.0.0.1:{admin_port}", proxy).wait_healthy()
        assert is_listening(port)
