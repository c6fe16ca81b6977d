"""The monitor's page, in headless Chromium."""

import re

import pytest
from playwright.sync_api import expect

from devengine.simulated import expected_text
from tests.harness import Cluster, wait_until
from tests.harness.handles import http

SECRET = "open sesame"
API_KEY = "a-clients-key"
MARKUP = "<img/src=x/onerror=alert(1)>"

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("dashboard"), secret=SECRET) as cluster:
        cluster.add_worker("context", agent=True)
        cluster.add_worker("generation")
        for _ in range(2):
            proxy = cluster.add_proxy(
                "--api-key", API_KEY, "--ttft-target", 30, "--access-log", cluster.logs / "access"
            )
            proxy.headers["authorization"] = f"Bearer {API_KEY}"
        yield cluster


@pytest.fixture(scope="module")
def monitor(cluster):
    return cluster.add_monitor("--probe-interval", 0.5)


@pytest.fixture(scope="module")
def tab(browser, monitor):
    """Any script error, breach of the page's policy or request elsewhere fails the module."""
    page, troubles = browser.new_page(), []
    page.on("pageerror", troubles.append)
    page.on("console", lambda line: "Security Policy" in line.text and troubles.append(line.text))
    page.on("request", lambda sent: sent.url.startswith(monitor.url) or troubles.append(sent.url))
    page.goto(monitor.url)
    yield page
    page.close()
    assert troubles == []


@pytest.fixture
def page(tab):
    verdict = tab.locator("#verdict")
    expect(verdict).not_to_have_text("Connecting")
    if verdict.inner_text() == "Locked":
        log_in(tab, SECRET)
    expect(verdict).to_have_text("Ready")
    return tab


def log_in(page, secret):
    page.get_by_label("Cluster secret").fill(secret)
    page.get_by_role("button", name="Open").click()


def row(page, table, name):
    return page.locator(f"#{table} tr", has_text=name)


def test_nothing_shows_until_the_secret_is_given(cluster, tab):
    page = tab
    page.evaluate("sessionStorage.clear()")
    page.reload()
    log_in(page, "a guess")
    expect(page.get_by_text("That is not the secret.")).to_be_visible()
    assert cluster.workers[0].id not in page.content()

    log_in(page, SECRET)
    page.reload()
    expect(row(page, "pool-context", cluster.workers[0].id)).to_contain_text("serving")
    expect(page.locator("#proxies tbody tr")).to_have_count(2)


def test_without_a_secret_the_page_opens_at_once_and_says_what_is_missing(browser, tmp_path):
    with Cluster(tmp_path, host="::1") as empty, browser.new_page() as page:
        monitor = empty.add_monitor()
        page.goto(monitor.url)
        expect(page.locator("#verdict")).to_have_text("Not ready")
        expect(page.locator("#notices")).to_contain_text("No worker is registered")
        monitor.process.kill()
        expect(page.locator("#verdict")).to_have_text("The monitor does not answer")


def test_the_charts_follow_traffic_on_any_proxy(cluster, page):
    def charted():
        cluster.proxies[1].complete(list(range(100, 420)), stream=True).raise_for_status()
        return re.match(r"(9\d|100)%", page.locator("#hits .figure").last.inner_text())

    wait_until(charted)
    expect(page.locator("#ttft .figure").first).to_have_text(re.compile(r"[\d.]+ m?smedian"))
    for chart in ("traffic", "good", "attainment", "ttft", "hits"):
        expect(page.locator(f"#{chart} .line.first").first).to_be_attached()
    expect(row(page, "pool-context", cluster.workers[0].id)).to_contain_text("320")
    expect(row(page, "pool-context", cluster.workers[0].id)).to_contain_text("100% prefill")
    expect(row(page, "goodput", "simulated")).to_contain_text("100% within 30 s")
    expect(row(page, "plan", "context")).to_contain_text("so a TTFT of 30 s takes")


def test_a_prompt_shows_its_answer_and_the_workers_that_served_it(cluster, page):
    page.get_by_label("Try a prompt").fill(MARKUP)
    page.get_by_role("button", name="Send").click()
    expect(page.locator("#outcome")).to_have_text("The API key is missing or wrong.")

    page.get_by_label("API key").fill(API_KEY)
    for kind, prompt in (("chat", [{"role": "user", "content": MARKUP}]), ("completion", MARKUP)):
        page.get_by_label("Kind of request").select_option(kind)
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#outcome blockquote")).to_have_text(expected_text(prompt, 64))
    hops = [re.compile("^proxy-"), *(worker.id for worker in cluster.workers[:2])]
    expect(page.locator("#outcome code")).to_have_text(hops)
    expect(row(page, "usage", "default")).to_contain_text("simulated")
    expect(row(page, "usage", "no good key")).to_be_visible()


@pytest.mark.parametrize("index", [0, 1], ids=["by its agent", "without an agent"])
def test_a_worker_is_drained_and_undrained(cluster, page, index):
    worker = cluster.workers[index]
    questions = []
    page.once("dialog", lambda question: questions.append(question.message) or question.accept())
    page.get_by_label(f"Drain {worker.id}").click()
    expect(row(page, "pools", worker.id)).to_contain_text("parked")
    assert f"{worker.id} is the last serving" in questions[0]
    expect(page.locator("#verdict")).to_have_text("Not ready")
    assert cluster.proxies[0].complete().status_code == 503

    page.get_by_label(f"Undrain {worker.id}").click()
    expect(page.locator("#verdict")).to_have_text("Ready")
    wait_until(lambda: all(proxy.complete().is_success for proxy in cluster.proxies))


def test_a_join_and_an_eviction_show_with_markup_as_mere_text(cluster, page):
    worker = cluster.add_worker("aggregated", model=MARKUP, register=False)
    worker.id = MARKUP.replace("/", "|")
    cluster.register(worker)
    expect(row(page, "pool-aggregated", worker.id)).to_contain_text(MARKUP)
    expect(row(page, "events", worker.id)).to_contain_text("joined")

    worker.process.kill()
    expect(row(page, "events", "evicted")).to_contain_text(re.compile("refuse"))
    expect(page.locator("#pool-aggregated")).to_have_count(0)
    expect(page.locator("main img")).to_have_count(0)


def test_a_proxy_that_embeds_a_monitor_serves_the_page_on_its_admin_port(cluster):
    proxy = cluster.add_proxy("--monitor", "--shutdown-delay", 0)
    assert "<title>Muster</title>" in http().get(proxy.admin.url).text
    workers = proxy.admin.get("/dashboard/state").json()["overview"]["workers"]
    assert cluster.workers[0].id in [worker["id"] for worker in workers]
    assert proxy.process.terminate() == 0


def test_only_the_pages_files_are_served_without_the_secret(monitor):
    assert "default-src 'none'" in http().get(monitor.url).headers["content-security-policy"]
    assert http().get(f"{monitor.url}/dashboard/state").status_code == 401
    for action in ("drain", "undrain", "prompt"):
        assert http().post(f"{monitor.url}/dashboard/{action}", json={}).status_code == 401


@pytest.mark.parametrize(
    ("action", "body", "status", "complaint"),
    [
        ("drain", {"worker": "nobody"}, 409, "no longer in the cluster"),
        ("undrain", {}, 400, "`worker`"),
        ("prompt", {"prompt": "Hi", "api_key": "a\r\nb"}, 400, "api_key"),
        ("prompt", {"prompt": "x" * 2**20}, 413, "exceeds"),
    ],
)
def test_a_bad_order_is_refused_with_its_cause(monitor, action, body, status, complaint):
    answer = monitor.post(f"/dashboard/{action}", body)
    assert answer.status_code == status
    assert complaint in answer.json()["error"]
