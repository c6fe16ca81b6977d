"""A replica's first seconds."""

import socket

from tests.harness import Service, free_ports, muster
from tests.harness.ports import is_listening


def test_the_admin_port_says_ready_only_once_the_public_port_listens(cluster, spawn):
    cluster.add_worker("aggregated")
    port, admin_port = free_ports(2)
    # The replica puts off listening while it asks this worker for its model's name.
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}"
        cluster.etcd.put("trtllm/silent", {"url": url, "server_role": "CONTEXT"})
        flags = "--etcd", cluster.etcd.url, "--port", port, "--admin-port", admin_port
        Service(f"http://127.0.0.1:{admin_port}", spawn(muster("proxy", *flags))).wait_healthy()
        assert is_listening(port)
