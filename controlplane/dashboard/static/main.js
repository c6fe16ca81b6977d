// Keeps the page up to date, and wires its controls.

import { Unauthorized, call, hasSecret, keepSecret } from "./api.js";
import { charts } from "./charts.js";
import { census, events, goodput, namesOf, notices, plan, pools, proxies, usage } from "./cluster.js";
import { byId, show } from "./dom.js";
import { offerModels, tryPrompt } from "./trial.js";

const REFRESH_MS = 1000;
const PATIENCE_MS = 10_000; // Well beyond the time that the monitor gives a proxy to answer.

const main = document.querySelector("main");

function render(state) {
  const { overview } = state;
  setVerdict(...(overview.ready ? ["Ready", "good"] : ["Not ready", "bad"]));
  byId("census").textContent = census(overview);
  show(byId("notices"), notices(state));
  show(byId("charts"), charts(state.points));
  show(byId("goodput"), goodput(state));
  show(byId("plan"), plan(state));
  byId("tenants").hidden = !overview.usage.length;
  show(byId("usage"), usage(state));
  show(byId("pools"), pools(state));
  show(byId("proxies"), proxies(state));
  show(byId("events"), events(state));
  offerModels(namesOf(overview.workers));
  main.hidden = false;
}

function setVerdict(text, tone) {
  show(byId("verdict"), [new Text(text)]);
  byId("verdict").className = `pill ${tone}`;
}

function askForSecret() {
  setVerdict("Locked", "warn");
  main.hidden = true;
  byId("login").hidden = false;
  byId("login-error").textContent = hasSecret() ? "That is not the secret." : "";
  byId("secret").focus();
}

/** Until the secret is refused. A tab that nobody sees costs the cluster nothing. */
async function follow() {
  for (;;) {
    try {
      if (!document.hidden) render(await call("state", undefined, AbortSignal.timeout(PATIENCE_MS)));
      main.classList.remove("outdated");
    } catch (error) {
      if (error instanceof Unauthorized) return askForSecret();
      console.warn(error);
      setVerdict("The monitor does not answer", "bad");
      main.classList.add("outdated");
    }
    await new Promise((resolve) => setTimeout(resolve, REFRESH_MS));
  }
}

async function drainOrUndrain(button) {
  const { route, worker, warning } = button.dataset;
  const question = `Drain ${worker}? It will get no new requests.\n\n${warning}`.trim();
  if (route === "drain" && !confirm(question)) return;
  byId("action-error").textContent = "";
  try {
    await call(route, { worker });
  } catch (error) {
    byId("action-error").textContent = `Cannot ${route} ${worker}: ${error.message}`;
  }
}

function onSubmit(id, action) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    action();
  });
}

onSubmit("trial", tryPrompt);
onSubmit("login", () => {
  keepSecret(byId("secret").value);
  byId("login").reset();
  byId("login").hidden = true;
  follow();
});
byId("pools").addEventListener("click", ({ target }) => {
  if (target.dataset.route) drainOrUndrain(target);
});
follow();
