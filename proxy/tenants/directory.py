"""Which tenant a key belongs to, and whether this replica knows enough to say."""

import time
from collections.abc import Callable, Collection, Iterable

from controlplane.tenancy.ledger import Ledger
from controlplane.tenancy.policy import DEFAULT_TENANT, Policy, TenantPolicy
from controlplane.tenancy.records import PolicyRecord, digest_of
from proxy.protocol.errors import ApiError
from proxy.tenants.tenant import Tenant

# How long a new replica waits for keys that the manifest promises, while none arrives. If nobody
# has restored them by then, nobody has them, and the keys that there are must work.
RESTORE_SECONDS = 10.0

_UNLISTED = TenantPolicy()


class Directory:
    def __init__(
        self, api_keys: Collection[str], on_policy: Callable[[Policy], None], *, logs_usage: bool
    ) -> None:
        """`api_keys` are the flag's."""
        self.policy = Policy()
        # A cluster that has no tenants, keys or access log does not pay for counting.
        self.counts_usage = self._logs_usage = logs_usage
        self.has_own_caches = False
        self.default = Tenant(DEFAULT_TENANT, _UNLISTED, is_alone=True)
        self.needs_key = True
        self._own_keys = frozenset(digest_of(key.encode()) for key in api_keys)
        self._on_policy = on_policy
        self._ledger = Ledger()
        self._record: PolicyRecord | None = None
        self._tenants: dict[str, Tenant] = {}  # At most one for each key, and the default.
        self._is_ready = False  # Once it is, it stays so, on what it knows.
        self._changed_at = 0.0

    def apply(self, ledger: Ledger) -> None:
        self._ledger, self._changed_at = ledger, time.monotonic()
        if (record := ledger.policy) is not None and record is not self._record:
            self._record, self.policy, self._tenants = record, record.policy, {}
            self.has_own_caches = any(each.own_cache for each in self.policy.tenants.values())
            self._on_policy(self.policy)
        has_keys = ledger.manifest.keys > 0 or ledger.manifest.revocations > 0
        if has_tenants := has_keys or bool(self.policy.tenants):
            self.default = self._tenants.get(DEFAULT_TENANT) or self._named(DEFAULT_TENANT)
        else:
            self.default = Tenant(DEFAULT_TENANT, _UNLISTED, is_alone=True)
        self.counts_usage = self._logs_usage or has_tenants
        self.unready_reason()
        self.needs_key = has_keys or bool(self._own_keys) or not self._is_ready

    def unready_reason(self) -> str | None:
        if self._is_ready:
            return None
        ledger = self._ledger
        held, promised = ledger.held, ledger.manifest
        if not ledger.synced:
            return "this proxy has not read the cluster's policy yet"
        if ledger.policy_error:
            return f"this proxy cannot read the cluster's policy: {ledger.policy_error}"
        if held.policy < promised.policy:
            return "the store has lost the cluster's policy; `muster apply` stores it again"
        if held != promised and time.monotonic() < self._changed_at + RESTORE_SECONDS:
            return "the cluster's keys are being restored"
        self._is_ready = True
        return None

    def tenant_of(self, presented: Iterable[bytes]) -> Tenant:
        """The tenant of the first key that is good. Raises 401 if none is."""
        problem, ledger = "is missing or wrong", self._ledger
        for key in presented:
            if not key:
                continue
            # Only digests are compared, so the time that this takes tells nothing about a key.
            digest = digest_of(key)
            if digest in ledger.revoked:
                problem = "has been revoked"
            elif record := ledger.keys.get(digest):
                if record.expires is None or time.time() < record.expires:
                    return self._tenants.get(record.tenant) or self._named(record.tenant)
                problem = "has expired"
            elif digest in self._own_keys:
                return self.default
        challenge = {"www-authenticate": "Bearer"}
        raise ApiError(401, f"The API key {problem}.", code="invalid_api_key", headers=challenge)

    def _named(self, name: str) -> Tenant:
        secret = self._record.salt_secret if self._record else ""
        self._tenants[name] = Tenant(name, self.policy.tenants.get(name, _UNLISTED), secret)
        return self._tenants[name]
