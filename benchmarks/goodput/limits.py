"""`python -m benchmarks.goodput.limits`: how true a tenant's rate limit is, and what tenants cost.

The rate is measured by what clients are told they have used. The CPU is measured as in
`benchmarks.overhead.apis`: proxies with and without tenants are loaded at the same time.
"""

import asyncio
import json
import random
import secrets
import statistics
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path

import click
import httpx

from benchmarks.overhead import report, routers
from benchmarks.overhead.cases import Figures, Run, measure
from benchmarks.overhead.requests import KEY
from controlplane.tenancy import changes
from controlplane.tenancy.policy import Policy, TenantPolicy
from tests.harness import Cluster
from tests.harness.process import clean_up_on_sigterm

LIMIT = 100_000  # Tokens a minute. The clients ask for about four times that.
REQUESTS_PER_SECOND = 15
RATE_SECONDS = 80  # So that minutes that start at 0 to 20 s can be counted.
TOLERANCE = 0.1
REPLICAS = (2, 4)

TENANTS, KEYS = 1000, 10_000
MOST_CPU = 1.05
NO_TENANTS = "no tenants"
POLICIES = {
    "10,000 keys, 1,000 tenants": TenantPolicy(weight=2.0),
    "each with both limits": TenantPolicy(tokens_per_minute=10**12, max_concurrent=1000),
}
# Whether routing is cache-aware, the requests in a round, and their fields.
CPU_CASES = {
    "2 KB request, cache-aware": (True, 2500, {}),
    "2 KB request, round robin": (False, 5000, {}),
    "2 KB stream of one token, round robin": (False, 4000, {"stream": True, "max_tokens": 1}),
}


async def offer(urls: Sequence[str], key: str) -> list[tuple[float, int]]:
    """When each request that was served was sent, and its tokens."""
    chance, served, started = random.Random(0), [], time.monotonic()

    async def ask(url: str, body: dict[str, object]) -> None:
        sent = time.monotonic() - started
        answer = await client.post(f"{url}/v1/completions", json=body)
        if answer.status_code != 429:
            served.append((sent, answer.raise_for_status().json()["usage"]["total_tokens"]))

    headers = {"authorization": f"Bearer {key}"}
    async with (
        httpx.AsyncClient(headers=headers, timeout=30) as client,
        asyncio.TaskGroup() as group,
    ):
        while time.monotonic() - started < RATE_SECONDS:
            prompt = " ".join(str(chance.random()) for _ in range(chance.randint(2, 36)))
            body = {"model": "simulated", "prompt": prompt, "max_tokens": chance.randint(10, 150)}
            group.create_task(ask(chance.choice(urls), body))
            # Evenly, since a lull in demand would look like a limit that allows too little.
            await asyncio.sleep(-(time.monotonic() - started) % (1 / REQUESTS_PER_SECOND))
    return served


def rates(logs: Path) -> dict[int, tuple[float, float]]:
    """By the number of replicas: the least and the most of the limit that any minute had."""
    key, policy = secrets.token_hex(), Policy(tenants={"a": TenantPolicy(tokens_per_minute=LIMIT)})
    with ExitStack() as stack:
        urls = []
        for count in REPLICAS:
            cluster = stack.enter_context(Cluster(logs))
            cluster.add_worker("aggregated", flags=("--decode-seconds-per-token", 0.01))
            routers.set_up(cluster, policy, {key: "a"})
            urls.append([cluster.add_proxy().url for _ in range(count)])

        async def offer_all() -> list[list[tuple[float, int]]]:
            return await asyncio.gather(*(offer(each, key) for each in urls))

        results = asyncio.run(offer_all())
    shares = {}
    for count, served in zip(REPLICAS, results, strict=True):
        starts = range(RATE_SECONDS - 60 + 1)
        minutes = [sum(n for sent, n in served if start <= sent < start + 60) for start in starts]
        shares[count] = min(minutes) / LIMIT, max(minutes) / LIMIT
    return shares


async def keyed(run: Run, *, api_keys: Sequence[str], count: int, fields: dict) -> Figures:
    """The proxy without tenants gets keys too, since the SDKs always send one."""
    requests = []
    for key in random.Random(0).choices(api_keys, k=count):
        request = run.writer.completion(2000, **fields)
        requests.append(replace(request, wire=request.wire.replace(KEY.encode(), key.encode(), 1)))
    return await run.cpu_per_request(requests)


def costs(logs: Path, repeats: int) -> dict[str, dict[str, list[float]]]:
    """Microseconds of CPU for a request, by case and policy."""
    names = [f"tenant-{number}" for number in range(TENANTS)]
    made = (changes.KEY_PREFIX + secrets.token_hex(32) for _ in range(KEYS))
    owners = dict(zip(made, cycle(names)))
    setups = {NO_TENANTS: lambda _cluster: None} | {
        title: partial(
            routers.set_up, policy=Policy(tenants=dict.fromkeys(names, each)), owners=owners
        )
        for title, each in POLICIES.items()
    }
    results = {case: {title: [] for title in setups} for case in CPU_CASES}
    pools = routers.Pools(logs)
    for cache_aware in (True, False):
        with ExitStack() as stack:
            start = partial(routers.start_muster, pools, logs, None, cache_aware=cache_aware)
            proxies = {t: stack.enter_context(start(prepare=each)) for t, each in setups.items()}
            for case, (is_cache_aware, count, fields) in CPU_CASES.items():
                load = partial(keyed, api_keys=list(owners), count=count, fields=fields)
                for repeat in range(repeats if is_cache_aware == cache_aware else 0):
                    order = sorted(proxies, reverse=bool(repeat % 2))
                    figures = measure([(load, proxies[t]) for t in order], pools, f"{repeat}")
                    for title, each in zip(order, figures, strict=True):
                        results[case][title].append(each["cpu"])
    pools.process.close()
    return results


def rate_table(shares: dict[int, tuple[float, float]]) -> str:
    lines = [["Replicas", "Tokens served in a minute, over the limit", "Within 10%"], ["---"] * 3]
    for count, (least, most) in shares.items():
        verdict = "met" if max(1 - least, most - 1) <= TOLERANCE else "MISSED"
        lines.append([str(count), f"{least:.3f} to {most:.3f}", verdict])
    return report.markdown(lines)


def cost_table(results: dict[str, dict[str, list[float]]]) -> str:
    lines = [["CPU", f"{NO_TENANTS}, µs", *POLICIES], ["---"] * (len(POLICIES) + 2)]
    for case, samples in results.items():
        plain = samples[NO_TENANTS]
        verdicts = (report.paired_verdict(samples[title], plain, MOST_CPU) for title in POLICIES)
        lines.append([case, f"{statistics.median(plain):.0f}", *verdicts])
    return report.markdown(lines)


@click.command()
@click.option("--only", type=click.Choice(["rate", "cpu"]), help="[default: both]")
@click.option("--repeats", type=click.IntRange(min=1), default=3, show_default=True)
@click.option("--out", type=Path, help="A folder for limits.json.")
def main(only: str | None, repeats: int, out: Path | None) -> None:
    """Measure a limit on tokens across replicas, and the CPU that keys and tenants take."""
    clean_up_on_sigterm()
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        if only != "cpu":
            results["rate"] = rates(Path(folder))
            click.echo(rate_table(results["rate"]) + "\n")
        if only != "rate":
            results["cpu"] = costs(Path(folder), repeats)
            click.echo(cost_table(results["cpu"]))
    if out:
        out.mkdir(parents=True, exist_ok=True)
        (out / "limits.json").write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
