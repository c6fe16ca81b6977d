"""The planner's advice, and how to get it from the monitor that leads."""

import httpx
import msgspec

from controlplane.net.causes import root_cause
from controlplane.registry.roster import Roster

PLAN_PATH = "/plan"
RESPONSE_TIMEOUT = 3.0  # The plan is ready made, and a live page waits for it.


class Advice(msgspec.Struct, frozen=True):
    """For one pool, which is the workers of one model and role."""

    current: int  # Those that serve. Workers that are starting, draining or parked do not count.
    desired: int
    reason: str


class Plan(msgspec.Struct, frozen=True, kw_only=True):
    version: int = 1
    models: dict[str, dict[str, Advice]] = {}  # By model, and then by `Worker.role_name`.


class NoPlan(Exception):
    """The message says why, for an operator."""


async def fetch_plan(client: httpx.AsyncClient, roster: Roster) -> Plan:
    if roster.leader is None:
        raise NoPlan("no monitor leads, and the plan is the leader's; start `muster monitor`")
    monitor = f"the monitor at {roster.leader.url}"
    try:
        reply = await client.get(roster.leader.url + PLAN_PATH, timeout=RESPONSE_TIMEOUT)
        if reply.status_code == 401:
            raise NoPlan(f"{monitor} wants the right cluster secret (--cluster-secret)")
        if reply.status_code == 404:
            raise NoPlan(f"{monitor} is of a release that makes no plans")
        if reply.is_error:
            raise NoPlan(f"{monitor} answers {reply.status_code}: {reply.text!r:.200}")
        return msgspec.json.decode(reply.content, type=Plan)
    except (httpx.HTTPError, httpx.InvalidURL, msgspec.DecodeError) as error:
        raise NoPlan(f"cannot get the plan from {monitor}: {root_cause(error)}") from error
