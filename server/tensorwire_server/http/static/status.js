// Polls v1/status and shows it. Whatever the server says goes into the page as text.
"use strict";

const POLL_MS = 1000;
const PATIENCE_MS = 15000;
const MAX_ROWS = 200;
const TOKEN_KEY = `tensorwire-token:${location.pathname}`; // one host may proxy several servers

const $ = (selector, root = document) => root.querySelector(selector);
let samples = [];
let polling = new AbortController();

// Rewriting equal text would drop the selection of someone who is copying an id.
function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

function resize(parent, count, make) {
  while (parent.children.length < count) parent.append(make());
  while (parent.children.length > count) parent.lastElementChild.remove();
}

function age(seconds) {
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([n]) => seconds >= n) ?? [1, "s"];
  return `${Math.floor(Math.max(0, seconds) / size)} ${unit}`;
}

// `cells` gives each cell of an item's row as [text, class].
function showTable(table, items, whenEmpty, cells) {
  const shown = items.length > MAX_ROWS ? [...items].sort((a, b) => b.bytes - a.bytes).slice(0, MAX_ROWS) : items;
  const body = table.tBodies[0];
  resize(body, shown.length, () => document.createElement("tr"));
  shown.forEach((item, n) => {
    cells(item).forEach(([text, className = ""], column) => {
      const cell = body.rows[n].cells[column] ?? body.rows[n].insertCell();
      const content = cell.firstChild ?? cell.appendChild(document.createElement("bdi"));
      cell.className = table.tHead.rows[0].cells[column].className;
      content.className = className;
      setText(content, text.toLocaleString("en"));
    });
  });
  const cut = shown.length < items.length ? `The ${MAX_ROWS} largest of ${items.length.toLocaleString("en")}.` : "";
  setText(table.caption, items.length ? cut : whenEmpty);
}

function showPlaces(state) {
  resize($("#places"), state.places.length, () => $("#place").content.firstElementChild.cloneNode(true));
  state.places.forEach((place, n) => {
    const card = $("#places").children[n];
    const share = place.used / Math.max(1, place.limit);
    setText($(".name", card), place.place);
    setText($(".device", card), place.description);
    setText($(".used", card), BYTES.format(place.used));
    setText($(".limit", card), `of ${BYTES.format(place.limit)}`);
    setText($(".yours", card), `yours: ${BYTES.format(place.your_used)} of ${BYTES.format(place.your_limit)}`);
    $(".yours", card).hidden = state.admin;
    $(".meter div", card).style.width = `${100 * share}%`;
    $(".meter div", card).classList.toggle("full", share > 0.9);
    const series = (state.admin ? ["used"] : ["used", "your_used"]).map((key) =>
      samples.map((s) => [state.time - s.time, s.places.find((p) => p.place === place.place)?.[key] ?? 0]),
    );
    $(".chart", card).setAttribute("aria-label", `Memory in use on ${place.place}`);
    drawChart($(".chart", card), series, BYTES);
  });
}

function showThroughput(state) {
  // A total falls when the server restarts or a user is removed.
  const [ops, up, down] = ["ops", "bytes_in", "bytes_out"].map((key) =>
    samples.slice(1).map((s, n) => [state.time - s.time, Math.max(0, s[key] - samples[n][key]) / (s.time - samples[n].time)]),
  );
  const latest = (rates, unit) => `${unit.format(rates.at(-1)?.[1] ?? 0)}/s`;
  setText($("#whose"), state.admin ? "everyone's" : "yours");
  setText($("#ops-rate"), latest(ops, COUNT));
  setText($("#ops-total"), `${state.ops.toLocaleString("en")} in all`);
  setText($("#up-rate"), latest(up, BYTES));
  setText($("#down-rate"), latest(down, BYTES));
  drawChart($("#ops-chart"), [ops], COUNT);
  drawChart($("#bytes-chart"), [up, down], BYTES);
}

function show(state) {
  const { sessions, published, ...sample } = state;
  samples = [...samples.filter((s) => s.time < state.time && s.time >= state.time - WINDOW_SECONDS), sample];
  $("#sign-in").hidden = true;
  $("#status").hidden = false;
  $("#sign-out").hidden = !sessionStorage.getItem(TOKEN_KEY);
  setText($("#version"), state.version);
  setText($("#viewer"), state.user + (state.admin ? " (admin)" : ""));
  showPlaces(state);
  showThroughput(state);
  showTable($("#sessions"), sessions, "No sessions are open.", (s) => [
    [s.id, "id"], [s.user], [s.label], [s.state, `badge ${s.state}`], [age(s.age)], [s.tensors], [BYTES.format(s.bytes)], [s.ops],
  ]);
  showTable($("#published"), published, "Nothing is published.", (p) => [
    [p.name], [p.user], [age(p.age)], [p.tensors], [BYTES.format(p.bytes)],
  ]);
}

function showLink(problem) {
  $("#link").hidden = false;
  $("#link").className = problem ? "badge lost" : "badge live";
  $("#status").classList.toggle("stale", Boolean(problem));
  setText($("#link"), problem ? `${problem}; retrying` : "live");
}

function askForToken(refusal) {
  polling.abort();
  sessionStorage.removeItem(TOKEN_KEY);
  samples = [];
  for (const element of document.querySelectorAll("#places, tbody, #viewer")) element.replaceChildren();
  for (const element of document.querySelectorAll("#status, #sign-out, #link")) element.hidden = true;
  setText($("#refusal"), refusal);
  $("#sign-in").hidden = false;
  $("#token").focus();
}

async function poll(stopped) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = token ? { Authorization: `Bearer ${token}` } : {};
  while (!stopped.aborted) {
    const started = performance.now();
    try {
      const signal = AbortSignal.any([stopped, AbortSignal.timeout(PATIENCE_MS)]);
      const response = await fetch("v1/status", { headers, signal, cache: "no-store" });
      if (response.status === 401) return askForToken(token ? "That token is wrong, or has been revoked." : "");
      if (response.ok) show(await response.json());
      showLink(response.ok ? "" : `the server answers ${response.status}`);
    } catch {
      if (!stopped.aborted) showLink("no answer from the server");
    }
    // A server with very many tensors takes long to count them, and is asked less often.
    const pause = Math.min(Math.max(POLL_MS, 5 * (performance.now() - started)), PATIENCE_MS);
    await new Promise((resume) => setTimeout(resume, pause));
  }
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const token = $("#token").value.trim();
  $("#token").value = "";
  if (!/^[ -~]+$/.test(token)) return askForToken("A token is printable ASCII. Check what you pasted.");
  sessionStorage.setItem(TOKEN_KEY, token);
  polling.abort();
  polling = new AbortController();
  poll(polling.signal);
});
$("#sign-out").addEventListener("click", () => askForToken(""));
poll(polling.signal);
