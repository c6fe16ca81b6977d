"""An overview of the cluster as text for a terminal."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import click

from controlplane.overview import Overview, ProxyRow, WorkerRow
from controlplane.overview.goodput import GoodputRow
from controlplane.overview.usage import UsageRow
from muster.logs import escape

UNKNOWN = "-"
MAX_ROWS = 30  # A cluster may have thousands of adapters, or of tenants.

_WORKER_COLUMNS = "WORKER ROLE STATE MODEL ENGINE URL REQUESTS TOKENS BACKLOG CACHED FEED USE"
_GOODPUT_COLUMNS = "MODEL REQUESTS/S GOOD/S GOOD TTFT ITL REFUSED/S"
_USAGE_COLUMNS = "TENANT MODEL REQUESTS PROMPT CACHED OUTPUT GOOD TTFT ITL REFUSED"
_NAME_COLUMNS = "NAME KIND WORKERS"
_PROXY_COLUMNS = "PROXY STATE URL ADMIN REQUESTS QUEUED"
_EVICTION_COLUMNS = "EVICTED AT REASON"


def render(overview: Overview) -> str:
    """Anyone who can write to the store chooses this text, so all of it is escaped."""
    evictions = ((e.worker, _clock(e.time), e.reason) for e in overview.evictions)
    sections = [
        _verdict(overview),
        _table(_WORKER_COLUMNS, map(_worker, overview.workers)),
        _table(_GOODPUT_COLUMNS, map(_goodput, overview.goodput)),
        _start_of_table(_USAGE_COLUMNS, list(map(_usage, overview.usage))),
        _names(overview),
        _table(_PROXY_COLUMNS, map(_proxy, overview.proxies)),
        _table(_EVICTION_COLUMNS, evictions),
        [f"Dashboard: {escape(overview.monitor_url)}/"] if overview.monitor_url else [],
    ]
    return "\n\n".join(filter(None, map("\n".join, sections)))


def _verdict(overview: Overview) -> Iterator[str]:
    if overview.ready:
        yield click.style("The cluster is ready.", fg="green", bold=True)
    else:
        yield click.style("The cluster is not ready.", fg="red", bold=True)
    for reason in overview.unready_reasons:
        yield f"  {escape(reason)}"
    for warning in overview.warnings:
        yield f"{click.style('Warning:', fg='yellow')} {escape(warning)}"


def _worker(worker: WorkerRow) -> Sequence[object]:
    state = worker.state if worker.breaker == "closed" else f"{worker.state}, avoided"
    where = (worker.model or None, worker.engine, worker.url)
    load = (worker.requests, worker.active_tokens, worker.backlog_tokens)
    return (
        worker.id,
        worker.role_name,
        state,
        *where,
        *load,
        _cache(worker),
        worker.feed,
        _use(worker),
    )


def _use(worker: WorkerRow) -> str | None:
    legs = Counter(worker.recent_legs)
    return ", ".join(f"{n / legs.total():.0%} {leg}" for leg, n in legs.most_common() if n) or None


def _goodput(row: GoodputRow) -> Sequence[object]:
    refusals = sorted(row.refusals_per_second.items(), key=lambda each: -each[1])
    return (
        row.model or None,
        f"{sum(row.per_second.values()):.2f}",
        f"{row.per_second.get('good', 0.0):.2f}",
        _percent(row.good_share),
        _attainment(row.ttft_attainment, row.ttft_target),
        _attainment(row.itl_attainment, row.itl_target),
        ", ".join(f"{rate:.2f} {cause}" for cause, rate in refusals) or None,
    )


def _usage(row: UsageRow) -> Sequence[object]:
    refusals = Counter(row.refusals).most_common()
    return (
        row.tenant or None,
        row.model or None,
        *(row.requests, row.prompt_tokens, row.cached_tokens, row.output_tokens),
        *map(_percent, (row.good_share, row.ttft_attainment, row.itl_attainment)),
        ", ".join(f"{count} {cause}" for cause, count in refusals) or None,
    )


def _attainment(share: float | None, target: float | None) -> str:
    return "no target" if target is None else f"{_percent(share)} within {target:g} s"


def _percent(share: float | None) -> str:
    return UNKNOWN if share is None else f"{share:.1%}"


def _cache(worker: WorkerRow) -> str | int | None:
    if worker.cached_tokens is None or not worker.cache_capacity:
        return worker.cached_tokens
    return f"{worker.cached_tokens} ({worker.cached_tokens / worker.cache_capacity:.0%})"


def _names(overview: Overview) -> list[str]:
    """Left out if the table of workers says it all."""
    if all(row.kind == "model" and row.workers for row in overview.names):
        return []
    rows = sorted(overview.names, key=lambda row: row.kind == "adapter")
    away = "none: it gets 503 until `muster forget`"
    return _start_of_table(_NAME_COLUMNS, [(r.name, r.kind, r.workers or away) for r in rows])


def _start_of_table(columns: str, rows: Sequence[Sequence[object]]) -> list[str]:
    lines, more = _table(columns, rows[:MAX_ROWS]), len(rows) - MAX_ROWS
    return [*lines, f"and {more} more, which --json lists"] if more > 0 else lines


def _proxy(proxy: ProxyRow) -> Sequence[object]:
    state = "not ready" if proxy.unready_reason else "ready"
    return proxy.id, state, proxy.url, proxy.admin_url, proxy.requests, proxy.queued


def _clock(seconds: float) -> str | None:
    try:
        return time.strftime("%X", time.localtime(seconds))
    except (OverflowError, OSError):
        return None


def _table(columns: str, rows: Iterable[Sequence[object]]) -> list[str]:
    """No lines at all if there are no rows."""
    cells = [[UNKNOWN if cell is None else escape(str(cell)) for cell in row] for row in rows]
    if not cells:
        return []
    cells.insert(0, columns.split())
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    heading, *lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return [click.style(heading, bold=True), *lines]
