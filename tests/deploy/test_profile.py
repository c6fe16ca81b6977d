"""The Prometheus and Grafana files, and the manual, against the metrics of real processes."""

import json
import re
import shutil
import subprocess
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

from tests.harness import Cluster, wait_until
from tests.harness.scrapes import Scrape

ROOT = Path(__file__).parents[2]
PROFILE = ROOT / "deploy/compose/observability"
LABEL_LIST = re.compile(r"\{([^}]*)\}| by \(([^)]*)\) ")

needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is not installed"
)


def alert_queries():
    groups = yaml.safe_load((PROFILE / "alerts.yaml").read_text())["groups"]
    return [rule["expr"] for group in groups for rule in group["rules"]]


def panel_queries():
    panels = json.loads((PROFILE / "grafana/dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$__rate_interval", "1m") for query in queries]


def names_in(query) -> tuple[set[str], set[str]]:
    """Its metrics and its labels."""
    query = re.sub(r'"[^"]*"|\[\w+\]', "", query)
    labels = re.findall(r"\w+", " ".join(map("".join, LABEL_LIST.findall(query))))
    words_but_functions = re.findall(r"\b[a-z]\w+\b(?!\()", LABEL_LIST.sub("", query))
    return set(words_but_functions) - {"or"}, set(labels)


def promtool(*arguments):
    result = subprocess.run(["promtool", *arguments], capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def scrapes(module_cluster):
    prefill = module_cluster.add_worker("context", agent=True)
    module_cluster.add_worker("generation")
    monitor, proxy = module_cluster.add_monitor(), module_cluster.add_proxy()
    proxy.complete(list(range(100, 200)), stream=True).raise_for_status()
    wait_until(lambda: Scrape(proxy.admin).series("muster_proxy_worker_feed_age_seconds"))
    return [Scrape(service) for service in (proxy.admin, prefill.agent, monitor)]


def test_every_metric_and_label_in_the_alerts_and_panels_exists(scrapes):
    exported = defaultdict(lambda: {"job", "instance"})  # Prometheus adds those two.
    for sample in (sample for scrape in scrapes for sample in scrape.samples):
        exported[sample.name] |= sample.labels.keys()

    for query in alert_queries() + panel_queries():
        metrics, labels = names_in(query)
        assert metrics, query
        assert metrics <= exported.keys(), query
        assert all(labels <= exported[metric] for metric in metrics), query


def test_the_manual_lists_exactly_the_metrics_that_there_are(scrapes):
    documented = set()
    for section in (ROOT / "docs/observability.md").read_text().split("\n#"):
        if prefix := re.match(r"#+ .*`(muster_\w+)`", section):
            first_cells = " ".join(re.findall(r"^\| (.*?) \|", section, re.MULTILINE))
            documented |= {prefix[1] + name for name in re.findall(r"`(\w+)`", first_cells)}

    families = [family for scrape in scrapes for family in scrape.families]
    exported = {family.name + "_total" * (family.type == "counter") for family in families}
    assert documented == {name for name in exported if not name.startswith("process_")}


def test_prometheus_scrapes_the_ports_that_compose_gives_the_services():
    services = yaml.safe_load((PROFILE.parent / "compose.yaml").read_text())["services"]
    listening = set()
    for name, service in services.items():
        if "MUSTER_PORT" in (variables := service.get("environment", {})):
            [alias] = service["networks"]["default"]["aliases"] if "networks" in service else [name]
            listening.add((alias, variables.get("MUSTER_ADMIN_PORT", variables["MUSTER_PORT"])))
    jobs = yaml.safe_load((PROFILE / "prometheus.yaml").read_text())["scrape_configs"]
    lookups = [lookup for job in jobs for lookup in job["dns_sd_configs"]]
    assert {(name, one["port"]) for one in lookups for name in one["names"]} == listening


@needs_promtool
def test_prometheus_accepts_the_configuration_and_every_panels_query(tmp_path):
    promtool("check", "config", "--syntax-only", PROFILE / "prometheus.yaml")
    rules = [{"record": f"panel{i}", "expr": query} for i, query in enumerate(panel_queries())]
    panels = tmp_path / "panels.yaml"
    panels.write_text(yaml.safe_dump({"groups": [{"name": "panels", "rules": rules}]}))
    promtool("check", "rules", panels, PROFILE / "alerts.yaml")


@needs_promtool
def test_on_several_hosts_prometheus_finds_the_agents_through_a_monitor(tmp_path):
    with Cluster(tmp_path, secret="hush") as cluster:
        workers = cluster.add_pair(agent=True)
        cluster.add_worker("generation")
        cluster.add_worker("generation", record={"agent_url": "http://[broken"})
        monitor = cluster.add_monitor()
        wait_until(lambda: monitor.get("/agents").is_success)
        (tmp_path / "cluster-secret").write_text("hush")
        (tmp_path / "alerts.yaml").touch()
        text = (PROFILE / "prometheus-hosts.yaml").read_text()
        text = re.sub(r"http://10\.0\.0\.\d:8300", monitor.url, text)
        config = tmp_path / "prometheus.yaml"
        config.write_text(text.replace("/run/prometheus", str(tmp_path)))

        def found():
            asked = ("check", "service-discovery", "--timeout=1s", config, "muster-agent")
            return {target["labels"]["instance"] for target in json.loads(promtool(*asked)) or ()}

        assert wait_until(found) == {worker.agent.url.removeprefix("http://") for worker in workers}
        assert monitor.get("/agents", headers={}).status_code == 401


@needs_promtool
def test_alerts_fire_when_they_should():
    promtool("test", "rules", Path(__file__).with_name("alert_cases.yaml"))
