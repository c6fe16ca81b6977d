"""A real etcd, and raw access to it that shares no code with the product."""

import base64
import json
import shutil
import ssl
import tempfile
from pathlib import Path

import httpx

from tests.harness.ports import free_ports
from tests.harness.process import Process
from tests.harness.waiting import wait_until

# etcd syncs every write, which on a busy disk is slow enough to cost it elections.
TMPFS = "/dev/shm" if Path("/dev/shm").is_dir() else None

# For `flags`. It leaves a test cluster room for hours, and `fill` uses it up within a second.
SMALL_QUOTA = f"--quota-backend-bytes={16 * 2**20}"
_BALLAST = "ballast"  # Outside every prefix that Muster watches.


class Etcd:
    """One or more members, serving when the constructor returns.

    With `tls`, the context that this class connects with, clients are served over HTTPS; give
    etcd its certificates in `flags`.
    """

    def __init__(
        self,
        logs: Path,
        members=1,
        *,
        flags=(),
        tls: ssl.SSLContext | None = None,
        host="127.0.0.1",
    ):
        host = f"[{host}]" if ":" in host else host
        scheme = "https" if tls else "http"
        self.urls = [f"{scheme}://{host}:{port}" for port in free_ports(members)]
        self._peers = [f"http://{host}:{port}" for port in free_ports(members)]
        self._data = Path(tempfile.mkdtemp(prefix="muster-etcd-", dir=TMPFS))
        self._http = httpx.Client(verify=tls or False, trust_env=False, timeout=3)
        self._frozen: set[int] = set()
        self.members = [
            Process([*self._command(index), *flags], logs, name="etcd") for index in range(members)
        ]
        self._wait_for_quorum()

    def _command(self, index):
        cluster = ",".join(f"m{number}={peer}" for number, peer in enumerate(self._peers))
        # A lone member has no one to lose an election to, and is ready sooner with a short one.
        election_ms = 100 if len(self._peers) == 1 else 1000
        return [
            shutil.which("etcd") or Path(__file__).parents[2] / ".tools/bin/etcd",
            f"--name=m{index}",
            f"--data-dir={self._data / str(index)}",
            f"--listen-client-urls={self.urls[index]}",
            f"--advertise-client-urls={self.urls[index]}",
            f"--listen-peer-urls={self._peers[index]}",
            f"--initial-advertise-peer-urls={self._peers[index]}",
            f"--initial-cluster={cluster}",
            f"--election-timeout={election_ms}",
            f"--heartbeat-interval={election_ms // 10}",
            "--logger=zap",
            "--log-level=warn",
        ]

    @property
    def url(self) -> str:
        """Every endpoint, as `--etcd` takes them."""
        return ",".join(self.urls)

    # Faults. Each takes members' indexes, and means all members without any.

    def stop(self, *indexes):
        for index in self._chosen(indexes):
            self.members[index].kill()
            self._frozen.discard(index)

    def start(self, *indexes):
        for index in self._chosen(indexes):
            if not self.members[index].running:
                self.members[index].start()
        self._wait_for_quorum()

    def freeze(self, *indexes):
        for index in self._chosen(indexes):
            self.members[index].freeze()
            self._frozen.add(index)

    def thaw(self, *indexes):
        for index in self._chosen(indexes):
            self.members[index].thaw()
            self._frozen.discard(index)

    def wipe(self):
        """Come back at the same addresses with no keys, no leases, and revision 1."""
        self.stop()
        shutil.rmtree(self._data)
        self.start()

    def compact(self):
        self.call("kv/compaction", revision=self.revision(), physical=True)

    def fill(self):
        """Write until etcd raises its NOSPACE alarm. It must have been given `SMALL_QUOTA`."""
        for _ in range(64):
            try:
                self.put(_BALLAST, bytes(2**20))  # Each revision is kept until a compaction.
            except AssertionError as refusal:
                assert "database space exceeded" in str(refusal)
                wait_until(self._alarms, "etcd to raise its alarm")
                return
        raise AssertionError("etcd took 64 MiB: start it with flags=[SMALL_QUOTA]")

    def make_room(self):
        """Recover from `fill` as the manual says: compact, defragment each member, and disarm."""
        self.delete(_BALLAST)
        self.compact()
        for index in self._awake():
            wait_until(lambda member=index: self._shrinks(member), "etcd's file to shrink")
        for alarm in self._alarms():
            self.call("maintenance/alarm", action="DEACTIVATE", **alarm)

    def revoke_leases(self):
        for lease in self.call("lease/leases").get("leases", []):
            self.call("lease/revoke", ID=lease["ID"])

    def leader(self) -> int:
        """The index of the member that leads, once one does."""

        def leaders():
            statuses = {i: self.call("maintenance/status", member=i) for i in self._awake()}
            return [i for i, s in statuses.items() if s.get("leader") == s["header"]["member_id"]]

        return wait_until(leaders, "etcd to elect a leader")[0]

    # Keys.

    def put(self, key: str, value: bytes | str | dict, *, ttl: int | None = None) -> int:
        """Write a key, under a lease that nobody renews if `ttl` is given. Returns the revision."""
        lease = self.call("lease/grant", TTL=ttl)["ID"] if ttl else 0
        value = json.dumps(value) if isinstance(value, dict) else value
        reply = self.call("kv/put", key=_encode(key), value=_encode(value), lease=lease)
        return int(reply["header"]["revision"])

    def get(self, key: str) -> bytes | None:
        return self.items(key).get(key)

    def items(self, prefix: str = "") -> dict[str, bytes]:
        pairs = self.call("kv/range", **_range(prefix)).get("kvs", [])
        return {
            base64.b64decode(pair["key"]).decode(): base64.b64decode(pair.get("value", ""))
            for pair in pairs
        }

    def records(self, prefix: str) -> dict[str, dict]:
        """The JSON values under a prefix, by the rest of their keys."""
        items = self.items(prefix).items()
        return {key.removeprefix(prefix): json.loads(value) for key, value in items}

    def delete(self, key: str):
        self.call("kv/deleterange", key=_encode(key))

    def delete_prefix(self, prefix: str = ""):
        self.call("kv/deleterange", **_range(prefix))

    def revision(self) -> int:
        return int(self.call("kv/range", key=_encode("any"))["header"]["revision"])

    def enable_auth(self, password: str):
        """Create the user `root`, require logins, and log this handle in."""
        self.call("auth/user/add", name="root", password=password)
        self.call("auth/role/add", name="root")
        self.call("auth/user/grant", user="root", role="root")
        self.call("auth/enable")
        self.log_in("root", password)

    def allow(self, user: str, password: str, access: str):
        """Give a user, who is created if need be, `READ` or `READWRITE` access to every key."""
        if user not in self.call("auth/user/list").get("users", []):
            self.call("auth/user/add", name=user, password=password)
            self.call("auth/role/add", name=user)
            self.call("auth/user/grant", user=user, role=user)
        self.call("auth/role/grant", name=user, perm={"permType": access, **_range("")})

    def log_in(self, user: str, password: str):
        self._http.headers.pop("authorization", None)
        token = self.call("auth/authenticate", name=user, password=password)["token"]
        self._http.headers["authorization"] = token

    def call(self, method: str, *, member: int | None = None, **request) -> dict:
        """Any method of etcd's JSON gateway."""
        url = self.urls[self._awake()[0] if member is None else member]
        response = self._http.post(f"{url}/v3/{method}", json=request)
        assert response.is_success, f"etcd refused {method}: {response.text}"
        return response.json()

    def close(self):
        for member in self.members:
            member.close()
        self._http.close()
        shutil.rmtree(self._data, ignore_errors=True)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _alarms(self) -> list[dict]:
        return self.call("maintenance/alarm", action="GET").get("alarms", [])

    def _shrinks(self, member: int) -> bool:
        """Not at the first try if this member has yet to finish the compaction."""
        self.call("maintenance/defragment", member=member)
        return int(self.call("maintenance/status", member=member)["dbSize"]) < 4 * 2**20

    def _chosen(self, indexes):
        return indexes or range(len(self.members))

    def _awake(self) -> list[int]:
        members = enumerate(self.members)
        return [index for index, member in members if member.running and index not in self._frozen]

    def _wait_for_quorum(self):
        if 2 * len(self._awake()) <= len(self.members):
            return
        for index in self._awake():
            health = f"{self.urls[index]}/health"
            self.members[index].wait_until(lambda url=health: self._http.get(url).is_success)


def _encode(text: bytes | str) -> str:
    return base64.b64encode(text.encode() if isinstance(text, str) else text).decode()


def _range(prefix: str) -> dict[str, str]:
    return {"key": _encode(prefix or "\0"), "range_end": _encode(prefix.encode() + b"\xff")}
