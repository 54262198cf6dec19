// Polls the router, and puts the panels on the page.

const POLL_MS = 2000;
const RATES_S = 60;
const main = document.querySelector("main");
// The answers of the last minute, the latest last.
let answers = [];
// Whether the user has chosen the request whose decision is shown.
let picked = false;

const fill = (id, ...children) => byId(id).replaceChildren(...children);
const isPaused = () => byId("pause").getAttribute("aria-pressed") === "true";

async function ask(path) {
  const key = sessionStorage.getItem("key");
  const headers = key ? { authorization: `Bearer ${key}` } : {};
  const reply = await fetch(path, { headers, cache: "no-store", signal: AbortSignal.timeout(20000) });
  const body = await reply.json();
  if (!reply.ok) throw Object.assign(new Error(body.error.message), { status: reply.status });
  return body;
}

function draw() {
  const fleet = answers.at(-1);
  if (!fleet) return;
  const routers = fleet.routers?.length > 1 ? `, ${fleet.routers.length} routers` : "";
  fill("place", `region ${fleet.region}${routers}`);
  fill("figures", ...figures(fleet));
  drawChart(byId("hits"), fleet, [["faint", bestShare], ["warm", hitShare]], percent, 1);
  drawChart(byId("ttft"), fleet, [["faint", (m) => m.ttft_p95_s], ["cool", (m) => m.ttft_p50_s]], time);
  fill("reasons", reasonsTable(fleet.window));
  byId("abroad").hidden = !fleet.regions?.length;
  fill("regions", regionsTable(fleet.regions ?? []));
  byId("measures").hidden = fleet.models.every(({ workers }) => workers.length <= MOST_WORKER_ROWS);
  const panels = fleet.models.flatMap((model) =>
    modelPanel(model, withRates(model, fleet, answers[0]), byId("measure").value));
  fill("workers", ...(panels.length ? panels : [note("No worker has joined yet.")]));
  fill("prefixes", prefixesTable(fleet.prefixes));
  fill("leases", leasesTable(fleet.leases));
  fill("moves", ...movesPanel(fleet));
  // Rows must not move from under a hand that is about to pick one.
  if (!byId("requests").querySelector("button:hover, button:focus-visible")) {
    fill("requests", requestsTable(fleet.requests, showDecision));
  }
  if (fleet.sample && !picked) fill("decision", ...decisionPanel(fleet.sample));
}

async function showDecision(id) {
  picked = true;
  try {
    const { attempts } = await ask(`admin/requests/${encodeURIComponent(id)}`);
    fill("decision", ...attempts.flatMap(decisionPanel));
  } catch (error) {
    fill("decision", note(error.message));
  }
}

async function refresh() {
  try {
    const fleet = await ask("admin/dashboard");
    // Another leader has another clock.
    answers = answers.filter(({ now_s }) => fleet.now_s - RATES_S < now_s && now_s < fleet.now_s);
    answers.push(fleet);
    [main.hidden, byId("login").hidden, main.className] = [false, true, ""];
    fill("notice", fleet.store_problem ?? "");
  } catch (error) {
    main.className = "stale";
    if (error.status === 401) {
      [main.hidden, byId("login").hidden] = [true, false];
      fill("notice", sessionStorage.getItem("key") ? "That is not the admin key." : "");
      sessionStorage.removeItem("key");
    } else {
      fill("notice", error.status ? error.message : "The router does not answer.");
    }
    return;
  }
  draw();
}

async function keepPolling() {
  if (!document.hidden && !isPaused() && byId("login").hidden) await refresh().catch(reportError);
  setTimeout(keepPolling, POLL_MS);
}

function onSubmit(id, act) {
  byId(id).addEventListener("submit", (event) => {
    event.preventDefault();
    act();
  });
}

onSubmit("lookup", () => showDecision(byId("wanted").value.trim()));
onSubmit("login", () => {
  // A header holds bytes, and the router compares those of UTF-8.
  const bytes = new TextEncoder().encode(byId("key").value.trim());
  sessionStorage.setItem("key", String.fromCharCode(...bytes));
  byId("key").value = "";
  refresh();
});
byId("pause").addEventListener("click", () => byId("pause").setAttribute("aria-pressed", !isPaused()));
fill("measure", ...Object.keys(MEASURES).map((name) => make("option", "", name)));
byId("measure").addEventListener("change", draw);
addEventListener("resize", draw);
keepPolling();
