// Signs in, polls v1/status, and says in the headline how far the figures can be trusted.
import { request, token } from "./api.js";
import { clearCards, record, showCards } from "./cards.js";
import { $, keepingStill, setText } from "./dom.js";
import { clearHolders, showHolders } from "./holders.js";
import { age } from "./units.js";

const POLL_MS = 1000;
const SLOWEST_POLL_MS = 5000;
const SILENCE_MS = 2750; // a pause, and the second for which the server waits for a stuck worker, fit in it
const WATCH_MS = 250;
const LAST_WORDS = { stopping: ", which was shutting down", failed: ", whose device had failed" };

let polling = new AbortController();
let state = null;
let shownAt = 0; // when `state` came
let heardAt = 0; // when any good answer last came
let badStatus = null; // of the last request, or 0 if it got no answer

const isOut = () => badStatus !== null || Date.now() - heardAt > SILENCE_MS;

// Its kind and its text.
function headline({ state, user, workers }) {
  if (state === "failed") return ["failed", "a device has failed"];
  if (state === "stopping") return ["stopping", "shutting down"];
  const stuck = workers.filter((worker) => worker.state === "unresponsive");
  if (stuck.length > 1) return ["unresponsive", `${stuck.length} workers are not answering`];
  if (!stuck.length) return ["live", "live"];
  return ["unresponsive", `${stuck[0].user === user ? "your worker" : `the worker of ${stuck[0].user}`} is not answering`];
}

function showHeadline(kind, text, secondsOld) {
  $("#link").hidden = false;
  $("#link").className = `badge ${kind}`;
  $("#status").classList.toggle("stale", kind === "lost");
  setText($("#link"), text);
  setText($("#figures-age"), secondsOld ? `figures are ${age(secondsOld)} old` : "");
}

function showOutage() {
  if (polling.signal.aborted || !isOut()) return;
  const problem = badStatus ? `the server answers ${badStatus}` : `no answer from the server${LAST_WORDS[state?.state] ?? ""}`;
  const secondsOld = state && (Date.now() - shownAt) / 1000;
  keepingStill(() => {
    showHeadline("lost", problem, secondsOld);
    if (state) showCards(state, secondsOld);
  });
}

function show(next) {
  record(next, isOut());
  [state, shownAt, heardAt, badStatus] = [next, Date.now(), Date.now(), null];
  keepingStill(() => {
    $("#sign-in").hidden = true;
    $("#status").hidden = false;
    $("#sign-out").hidden = !token.get();
    setText($("#version"), state.version);
    setText($("#viewer"), state.user + (state.admin ? " (admin)" : ""));
    showHeadline(...headline(state));
    showCards(state);
    showHolders(state);
  });
}

function askForToken(refusal) {
  polling.abort();
  token.forget();
  state = null;
  clearCards();
  clearHolders();
  for (const element of document.querySelectorAll("#viewer, #figures-age")) element.replaceChildren();
  for (const element of document.querySelectorAll("#status, #sign-out, #link")) element.hidden = true;
  setText($("#refusal"), refusal);
  $("#sign-in").hidden = false;
  $("#token").focus();
}

// The status is 0 if no whole answer came.
async function get(path, stopped) {
  try {
    const response = await request("GET", path, stopped);
    return { status: response.status, body: response.ok ? await response.json() : null };
  } catch {
    return { status: 0, body: null };
  }
}

// A server with very many tensors takes long to count them. It is asked less often, and in between only if it is ready.
async function poll(stopped) {
  [heardAt, badStatus] = [Date.now(), null];
  let due = 0;
  while (!stopped.aborted) {
    if (performance.now() < due && (await get("readyz", stopped)).body && !isOut()) {
      heardAt = Date.now();
    } else {
      const started = performance.now();
      const { status, body } = await get("v1/status", stopped);
      if (stopped.aborted) return;
      if (status === 401) return askForToken(token.get() ? "That token is wrong, or has been revoked." : "");
      due = body && !isOut() ? started + Math.min(5 * (performance.now() - started), SLOWEST_POLL_MS) : 0;
      if (body) show(body);
      else badStatus = status;
    }
    showOutage();
    await new Promise((resume) => setTimeout(resume, POLL_MS));
  }
}

$("#sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const given = $("#token").value.trim();
  $("#token").value = "";
  if (!/^[ -~]+$/.test(given)) return askForToken("A token is printable ASCII. Check what you pasted.");
  token.set(given);
  polling.abort();
  polling = new AbortController();
  poll(polling.signal);
});
$("#sign-out").addEventListener("click", () => askForToken(""));
poll(polling.signal);
setInterval(showOutage, WATCH_MS);
