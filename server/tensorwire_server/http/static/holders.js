// The tables of what holds memory, and what ending a session or a worker would lose.
import { closeConfirmation, confirmDelete, refreshConfirmation } from "./confirm.js";
import { $ } from "./dom.js";
import { Table } from "./table.js";
import { BYTES, age, counted } from "./units.js";

const EVERYONE = "(everyone)"; // the owner of the programs given by --program
const MAX_NAMED = 5;
const MODES = { batches: "unnamed", rest: "REST session", request: "one request" };
let state = null;

const total = (sizes) => Object.values(sizes).reduce((sum, n) => sum + n, 0);
const client = (session) => session.label || MODES[session.mode];

// The host is charged for programs and request bodies even when it is not among the places.
function byPlace(sizes) {
  const entries = Object.entries(sizes).sort();
  if (entries.length !== 1) return entries.map(([place, n]) => `${BYTES.format(n)} on ${place}`).join("\n");
  const [[place]] = entries;
  return state.places.every((served) => served.place === place) ? "" : `on ${place}`;
}

function listed(items, noun, name) {
  const more = items.length > MAX_NAMED ? ` and ${items.length - MAX_NAMED} more` : "";
  const bytes = BYTES.format(total(items.map((item) => item.bytes)));
  return items.length && `${counted(items.length, noun)} (${bytes}): ${items.slice(0, MAX_NAMED).map(name).join(", ")}${more}`;
}

function sessionLosses(id) {
  const session = state.sessions.find((s) => s.id === id && s.state !== "closing");
  if (!session) return null;
  return [
    `It belongs to ${session.user}: ${client(session)}.`,
    `It loses ${counted(session.tensors, "tensor")} and any queued work, ${BYTES.format(session.bytes)} in all. Published names stay.`,
    session.op && `It is running ${session.op}, and keeps that memory until the kernel stops.`,
    session.stale && "Its worker is not answering, so these figures are old.",
  ].filter(Boolean);
}

function workerLosses(pid) {
  const worker = state.workers.find((w) => w.pid === pid);
  if (!worker) return null;
  if (worker.user === EVERYONE) return ["Every request that is running one of everyone's programs fails.", "They are loaded again when next used."];
  const [sessions, published, programs] = [state.sessions, state.published, state.programs].map((rows) =>
    rows.filter((row) => row.user === worker.user),
  );
  const lost = [
    listed(sessions, "session", client),
    listed(published, "published name", (row) => row.name),
    listed(programs, "stored program", (row) => row.name),
  ].filter(Boolean);
  return [
    ...(lost.length ? lost.map((what) => `It loses ${what}.`) : ["It has no sessions, published names or programs."]),
    worker.stale && "It is not answering, so it may hold more than this.",
  ].filter(Boolean);
}

const field = (title, name, kind) => ({ title, kind, value: (row) => row[name] });
const mean = (title, name, text) => ({ title, kind: "number", value: (row) => row[name] ?? 0, text: (n) => (n ? text(n) : "") });
const USER = field("User", "user");
const TENSORS = field("Tensors", "tensors", "number");
const AGE = { ...field("Age", "age", "number"), text: age };
const STATE = { ...field("State", "state", "state"), style: (row) => `badge ${row.state}` };
const MEMORY = {
  ...field("Memory", "bytes", "number memory"),
  text: BYTES.format,
  note: (row) => byPlace(row.places),
  warning: (row) => (row.stale ? "old figures" : ""),
};
const NAMES = {
  key: (row) => JSON.stringify([row.user, row.name]),
  columns: [field("Name", "name", "name"), USER, AGE, TENSORS, MEMORY],
};

const tables = {
  sessions: new Table($("#sessions"), {
    key: (session) => session.id,
    whenEmpty: "No sessions are open.",
    columns: [
      field("Session", "id", "id"),
      USER,
      { title: "Client", kind: "name", value: client },
      { ...STATE, note: (session) => session.op },
      AGE,
      TENSORS,
      field("Ops", "ops", "number"),
      MEMORY,
    ],
    action: {
      title: "End",
      label: ({ id }) => `End session ${id}`,
      allowed: (session) => session.state !== "closing",
      run: ({ id }) =>
        confirmDelete({
          question: `End session ${id}?`,
          verb: "End session",
          path: `v1/sessions/${encodeURIComponent(id)}`,
          losses: () => sessionLosses(id),
        }),
    },
  }),
  published: new Table($("#published"), { ...NAMES, whenEmpty: "Nothing is published." }),
  programs: new Table($("#programs"), {
    ...NAMES,
    whenEmpty: "No programs are stored.",
    columns: [
      { ...field("Name", "name", "name"), note: (program) => (program.shared ? "shared" : "") },
      USER,
      AGE,
      TENSORS,
      field("Requests", "requests", "number"),
      field("Errors", "errors", "number"),
      mean("Mean latency", "latency", (seconds) => `${(1000 * seconds).toFixed(1)} ms`),
      mean("Mean batch", "batch_size", (rows) => rows.toFixed(1)),
      MEMORY,
    ],
  }),
  workers: new Table($("#workers"), {
    key: (worker) => worker.pid,
    whenEmpty: "No workers are running.",
    columns: [
      field("User", "user", "name"),
      { ...field("Process", "pid", "number"), text: String },
      { ...STATE, warning: (worker) => (worker.stale ? "Its rows show the last figures that it gave." : "") },
      AGE,
      { title: "Overhead", kind: "number", value: (w) => total(w.overhead), text: BYTES.format, note: (w) => byPlace(w.overhead) },
      { ...MEMORY, warning: (worker) => (worker.stale ? "at most" : "") },
    ],
    action: {
      title: "Stop",
      label: ({ user }) => `Stop the worker of ${user}`,
      allowed: () => true,
      run: ({ user, pid }) =>
        confirmDelete({
          question: `Stop the worker of ${user} at once?`,
          verb: "Stop worker",
          path: `v1/worker?${new URLSearchParams({ user })}`,
          losses: () => workerLosses(pid),
        }),
    },
  }),
};

// A script of short ops is between two of them at most instants, so one that has run any since the last look is busy.
export function showHolders(next) {
  const before = new Map(state?.sessions.map((session) => [session.id, session.ops]));
  const sessions = next.sessions.map((s) => (s.state === "idle" && s.ops > before.get(s.id) ? { ...s, state: "busy" } : s));
  state = { ...next, sessions };
  for (const [name, table] of Object.entries(tables)) table.show(state[name]);
  refreshConfirmation();
}

export function clearHolders() {
  closeConfirmation();
  state = null;
  for (const table of Object.values(tables)) table.clear();
}
