// One function for each panel, from the router's data to elements.

// Purple is the client's to fix, and blue the operator's.
const REASONS = {
  hit: ["good", "Hit", "What had been seen before was cached"],
  first_sight: ["faint", "First sight", "This text had not been seen"],
  too_short: ["plum", "Too short", "Under one block, or too short for the lease it asked for"],
  model_changed: ["plum", "Model changed", "The same prompt went to another model"],
  tools_changed: ["plum", "Tools changed", "The tools, or their order, differ from before"],
  system_changed: ["plum", "System changed", "The system prompt differs from before"],
  message_changed: ["plum", "Message changed", "An earlier message was rewritten"],
  template_changed: ["plum", "Template changed", "The same messages were rendered otherwise"],
  expired: ["cool", "Expired", "Its lease had ended, and it was then evicted"],
  evicted: ["cool", "Evicted", "Other prompts pushed it out of the cache"],
  worker_lost: ["cool", "Worker lost", "The worker that had it failed, restarted or left"],
  load: ["cool", "Sent elsewhere", "A busier worker has it"],
  region: ["cool", "In another region", "Another region has it"],
};
// Past this many, a model's workers are a heat map, and only some get a row.
const MOST_WORKER_ROWS = 16;
const ROWS_UNDER_HEAT = 8;
const MEASURES = {
  "requests in flight": [(worker) => worker.in_flight, count],
  "cache fill": [(worker) => worker.fill, percent, 1],
  "hit share": [(worker) => worker.hit_share, percent, 1],
  "evicted tokens/s": [(worker) => worker.evicted_per_s, count],
};

const hitShare = (sums) => share(sums.cached_tokens, sums.prompt_tokens);
const bestShare = (sums) => share(sums.reusable_tokens, sums.prompt_tokens);
const stateOf = (worker) => (worker.ejected ? "ejected" : worker.state);
const toneOf = (worker) => ({ up: "good", down: "bad", ejected: "bad" })[stateOf(worker)] ?? "plum";

function reasonTag(reason, message) {
  const [tone, name, meaning] = REASONS[reason];
  return titled(tag(tone, message == null ? name : `Message ${message} changed`), meaning);
}

function figures(fleet) {
  const { window: sums, models, leases, now_s } = fleet;
  const workers = models.flatMap((model) => model.workers);
  const up = workers.filter((worker) => stateOf(worker) === "up").length;
  const minute = fleet.timeline.filter((moment) => moment.start_s > now_s - 60);
  const span_s = fleet.timeline[0]?.start_s > now_s - 60 ? now_s - minute[0].start_s : 60;
  const rate = sum(minute.map((moment) => moment.requests)) / Math.max(span_s, 1);
  const inFlight = sum(workers.map((worker) => worker.in_flight));
  const queued = sum(models.map((model) => model.queued));
  return [
    ["Hit share, 5 min", percent(hitShare(sums)), `of a best possible ${percent(bestShare(sums))}`],
    ["First token, median", time(sums.ttft_p50_s), `p95 ${time(sums.ttft_p95_s)}`],
    ["Requests a second", count(rate), `${count(inFlight)} in flight, ${count(queued)} queued`],
    ["Workers up", `${up} of ${workers.length}`, plural(models.length, "model")],
    ["Leases", count(leases.count), `${count(leases.denied)} denied, ${count(leases.displaced)} displaced`],
  ].map(([name, value, more]) => make("div", "card", note(name), make("strong", "", value), note(more)));
}

function reasonsTable({ missed_tokens: tokens, by_reason: requests }) {
  const total = sum(Object.values(tokens));
  const rows = Object.keys(tokens).filter((reason) => tokens[reason]);
  return table([
    ["Reason", "", (reason) => reasonTag(reason)],
    ["", "wide", (reason) => bar([REASONS[reason][0], tokens[reason] / total])],
    ["Tokens", "number", (reason) => count(tokens[reason])],
    ["Requests", "number", (reason) => count(requests[reason] ?? 0)],
  ], rows.sort((a, b) => tokens[b] - tokens[a]), "No request has ended lately.");
}

function regionsTable(regions) {
  const link = (region) => (region.connected ? tag("good", "connected") : tag("bad", "cut off"));
  return table([
    ["Other region", "", (region) => region.name],
    ["Link", "", (region) => titled(link(region), region.problem ?? "")],
    ["Cache fill", "wide", (region) => bar(["pale", region.load?.fill])],
    ["Full", "number", (region) => percent(region.load?.fill)],
    ["Workers", "number", (region) => count(region.load?.workers)],
    ["In flight", "number", (region) => count(region.load?.in_flight)],
    ["Queued", "number", (region) => count(region.load?.queued)],
    ["Round trip", "number", (region) => time(region.round_trip_s)],
    ["Sent there", "number", (region) => count(region.forwarded)],
    ["Received", "number", (region) => count(region.received)],
  ], regions, "");
}

// Rates are since `earlier`, an older answer of the router's.
function withRates(model, fleet, earlier) {
  const old = earlier.models.find(({ name }) => name === model.name)?.workers ?? [];
  const before = new Map(old.map((worker) => [worker.name, worker]));
  return model.workers.map((worker) => {
    const rise = (name) => Math.max(worker[name] - (before.get(worker.name) ?? worker)[name], 0);
    const lately = share(rise("cached_tokens"), rise("prompt_tokens"));
    return {
      ...worker,
      fill: share(worker.resident_blocks, worker.capacity_blocks),
      leased: share(worker.leased_blocks, worker.capacity_blocks),
      hit_share: lately ?? hitShare(worker),
      evicted_per_s: share(rise("evicted_blocks") * worker.block_size, fleet.now_s - earlier.now_s),
    };
  });
}

function workersTable(workers) {
  const busiest = Math.max(4, ...workers.map((worker) => worker.in_flight));
  const cache = ({ fill, kv_usage }) => bar(["warm", kv_usage], ["pale", fill - kv_usage]);
  const legend = make("span", "", tag("warm", "Cache in use"), tag("pale", "kept"));
  return table([
    ["Worker", "", (worker) => worker.name],
    ["State", "", (worker) => tag(toneOf(worker), stateOf(worker))],
    [legend, "wide", cache],
    ["Full", "number", (worker) => percent(worker.fill)],
    ["Leased", "number", (worker) => percent(worker.leased)],
    ["Load", "wide", (worker) => bar(["cool", worker.in_flight / busiest])],
    ["In flight", "number", (worker) => count(worker.in_flight)],
    ["Hit share", "number", (worker) => percent(worker.hit_share)],
    ["Evicted tokens/s", "number", (worker) => count(worker.evicted_per_s)],
  ], workers, "It has no workers.");
}

function modelPanel(model, workers, measure) {
  const facts = `${plural(workers.length, "worker")}, ${count(model.queued)} queued`;
  const title = make("h3", "", model.name, " ", make("span", "note", model.problem ?? facts));
  if (workers.length <= MOST_WORKER_ROWS) return [title, workersTable(workers)];
  const [read, label, fixedTop] = MEASURES[measure];
  const top = fixedTop ?? Math.max(1, ...workers.map(read));
  const cells = workers.map((worker) => {
    const cell = make("i", toneOf(worker));
    cell.style.setProperty("--heat", (read(worker) ?? 0) / top);
    return titled(cell, `${worker.name}: ${stateOf(worker)}, ${measure} ${label(read(worker))}`);
  });
  const isUp = (worker) => stateOf(worker) === "up";
  const first = workers.toSorted((a, b) => isUp(a) - isUp(b) || read(b) - read(a));
  const scale = `Full colour is ${label(top)}; a ring is a worker that is not up. Those come first below.`;
  return [title, make("div", "heat", ...cells), note(scale), workersTable(first.slice(0, ROWS_UNDER_HEAT))];
}

function prefixesTable(prefixes) {
  const where = ({ workers }) => (workers.length > 1 ? `${workers.length}: ` : "") + workers.join(", ");
  return table([
    ["Digest", "", (prefix) => titled(make("span", "id", prefix.id), prefix.model)],
    ["Tenant", "", (prefix) => prefix.tenant],
    ["Tokens", "number", (prefix) => count(prefix.tokens)],
    ["Requests", "number", (prefix) => count(prefix.requests)],
    ["Cached on", "", (prefix) => where(prefix) || "no worker here"],
  ], prefixes, "No prefix is shared at present.");
}

function leasesTable({ largest }) {
  return table([
    ["Leased by", "", (lease) => lease.tenant],
    ["On", "", (lease) => lease.worker],
    ["Tokens", "number", (lease) => count(lease.tokens)],
    ["Left", "number", (lease) => time(lease.left_s)],
  ], largest, "There are no leases.");
}

function movesPanel({ moves, errands, now_s }) {
  const totals = Object.entries(errands).map(([reason, number]) => `${reason} ${count(number)}`);
  return [
    table([
      ["Errand", "", (move) => move.reason],
      ["To", "", (move) => (move.source ? `${move.worker} from ${move.source}` : move.worker)],
      ["Tokens", "number", (move) => count(move.tokens)],
      ["Ago", "number", (move) => time(Math.max(now_s - move.at_s, 1))],
    ], moves, "No prefix has been moved or copied."),
    note(totals.length ? `In all: ${totals.join(", ")}` : ""),
  ];
}

const placeOf = (request) => request.worker ?? (request.region ? `region ${request.region}` : NOTHING);
const cachedOf = (request) => request.cached_tokens ?? request.predicted_tokens;

function outcomeTag({ reason, message, state, region }) {
  if (state === "refused" || state === "ended") return tag("bad", state === "ended" ? "Cut short" : "Refused");
  if (reason) return reasonTag(reason, message);
  return tag("faint", region ? "Forwarded" : state);
}

function requestsTable(requests, pick) {
  const button = (request) => {
    const element = titled(make("button", "id", request.request_id), request.request_id);
    element.addEventListener("click", () => pick(request.request_id));
    return element;
  };
  return table([
    ["Id", "", button],
    ["Tenant", "", (request) => request.tenant],
    ["Served by", "", placeOf],
    ["Tokens", "number", (request) => count(request.prompt_tokens)],
    ["Cached", "number", (request) => percent(share(cachedOf(request), request.prompt_tokens))],
    ["TTFT", "number", (request) => time(request.ttft_s)],
    ["Cache", "", outcomeTag],
  ], requests, "There have been no requests.");
}

function decisionPanel(request) {
  const cost = (offer) => offer.wait_s + offer.running_s + (offer.room_s ?? 0);
  const offers = request.offers.toSorted((a, b) => cost(a) - cost(b));
  const most = Math.max(...offers.map(cost));
  const pieces = ({ wait_s, running_s, room_s }) =>
    bar(["cool", wait_s / most], ["warm", running_s / most], ["plum", room_s / most]);
  const missed = request.missed_tokens ? `: ${plural(request.missed_tokens, "token")} computed` : "";
  return [
    make("h3", "id", request.request_id),
    make("p", "", outcomeTag(request), `${missed}. ${REASONS[request.reason]?.[2] ?? placeOf(request)}.`),
    note(`${request.tenant}, ${request.model}, ${time(request.ago_s)} ago`),
    note(
      `${plural(request.prompt_tokens, "token")}, ${count(request.cached_tokens)} cached `,
      `(${count(request.predicted_tokens)} predicted). Placed after ${time(request.placed_s)}, `,
      `first token ${time(request.ttft_s)}, ended ${time(request.took_s)}.`,
    ),
    table([
      ["Worker", "", (offer) => offer.worker + (offer.worker === request.worker ? " ✓" : "")],
      ["Cached", "number", (offer) => count(offer.cached_tokens)],
      [tag("cool", "Wait"), "number", (offer) => time(offer.wait_s)],
      [tag("warm", "Work"), "number", (offer) => time(offer.running_s)],
      [tag("plum", "Room"), "number", (offer) => time(offer.room_s)],
      ["Cost", "number", (offer) => (offer.room_s == null ? "≥ " : "") + time(cost(offer))],
      ["", "wide", pieces],
    ], offers, "No worker here was chosen.", (offer) => (offer.worker === request.worker ? "chosen" : "")),
  ];
}
