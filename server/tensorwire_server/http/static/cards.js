// The cards of memory and throughput, and the history behind their charts.
import { WINDOW_SECONDS, drawChart } from "./charts.js";
import { $, resize, setText } from "./dom.js";
import { BYTES, COUNT, whole } from "./units.js";

const NEARLY_FULL = 0.9;
let runs = []; // of samples, with no outage or restart inside any

export function record({ time, started, places, ops, bytes_in, bytes_out }, afterOutage) {
  const last = runs.at(-1)?.at(-1);
  if (!last || afterOutage || last.started !== started || last.time >= time) runs.push([]);
  runs = runs.map((run) => run.filter((s) => s.time < time && s.time >= time - WINDOW_SECONDS));
  runs.at(-1).push({ time, started, places, ops, bytes_in, bytes_out });
  runs = runs.filter((run) => run.length);
}

export function clearCards() {
  runs = [];
  $("#places").replaceChildren();
}

// `value` takes a sample and the one before it, and gives undefined where there is no point to draw.
function series(now, value) {
  const points = (run) => run.map((sample, n) => [now - sample.time, value(sample, run[n - 1])]);
  return runs.map((run) => points(run).filter(([ago, y]) => ago <= WINDOW_SECONDS && y !== undefined));
}

function warnings(place) {
  const yoursLeft = BYTES.format(Math.max(0, place.your_limit - place.your_used));
  const isYoursFull = place.your_limit < place.limit && place.your_used > NEARLY_FULL * place.your_limit;
  return [
    isYoursFull && `You are near your limit: ${yoursLeft} of ${BYTES.format(place.your_limit)} is left.`,
    place.free < (1 - NEARLY_FULL) * place.limit && `${place.place} is nearly full: ${BYTES.format(place.free)} is free.`,
  ].filter(Boolean);
}

function showPlace(card, place, admin, now) {
  const showsYours = !admin || place.your_limit < place.limit;
  const [used, overhead] = $(".meter", card).children;
  card.classList.toggle("failed", Boolean(place.problem));
  setText($(".name", card), place.place);
  setText($(".device", card), place.description);
  setText($(".used", card), BYTES.format(place.used));
  setText($(".limit", card), `of ${BYTES.format(place.limit)}`);
  setText($(".free", card), place.problem ? "unusable" : `${BYTES.format(place.free)} free`);
  setText($(".yours", card), showsYours ? `yours: ${BYTES.format(place.your_used)} of ${BYTES.format(place.your_limit)}` : "");
  setText($(".overhead", card), place.overhead ? `workers' overhead: ${BYTES.format(place.overhead)}` : "");
  setText($(".problem", card), place.problem ? `This device has failed: ${place.problem}` : "");
  setText($(".warning", card), place.problem ? "" : warnings(place).join(" "));
  used.style.width = `${(100 * place.used) / Math.max(1, place.limit)}%`;
  overhead.style.width = `${(100 * place.overhead) / Math.max(1, place.limit)}%`;
  used.classList.toggle("full", place.free < (1 - NEARLY_FULL) * place.limit);
  const lines = (showsYours ? ["used", "your_used"] : ["used"]).map((key) =>
    series(now, (sample) => sample.places.find((p) => p.place === place.place)?.[key]),
  );
  $(".chart", card).setAttribute("aria-label", `Memory in use on ${place.place}`);
  drawChart($(".chart", card), lines, BYTES);
}

function showThroughput(state, now, isOld) {
  // A total falls when a user is removed.
  const [ops, up, down] = ["ops", "bytes_in", "bytes_out"].map((key) =>
    series(now, (sample, last) => last && Math.max(0, sample[key] - last[key]) / (sample.time - last.time)),
  );
  const latest = (rates, unit) => (isOld || !rates.at(-1).length ? "–" : `${unit.format(rates.at(-1).at(-1)[1])}/s`);
  setText($("#whose"), state.admin ? "everyone's" : "yours");
  setText($("#ops-rate"), latest(ops, COUNT));
  setText($("#ops-total"), `${whole(state.ops)} in all`);
  setText($("#up-rate"), latest(up, BYTES));
  setText($("#down-rate"), latest(down, BYTES));
  drawChart($("#ops-chart"), [ops], COUNT);
  drawChart($("#bytes-chart"), [up, down], BYTES);
}

// During an outage `state` is some seconds old, and the charts move on without it.
export function showCards(state, secondsOld = 0) {
  const now = state.time + secondsOld;
  resize($("#places"), state.places.length, () => $("#place").content.firstElementChild.cloneNode(true));
  state.places.forEach((place, n) => showPlace($("#places").children[n], place, state.admin, now));
  setText($("#no-gpu"), state.gpu_problem ? `No GPU: ${state.gpu_problem}` : "");
  showThroughput(state, now, secondsOld > 0);
}
