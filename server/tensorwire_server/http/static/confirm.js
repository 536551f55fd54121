// The dialog that says what will be lost, sends the DELETE, and shows a refusal.
import { request } from "./api.js";
import { $, resize, setText } from "./dom.js";

let asked = null;

// `losses` gives the lines that say what would be lost now, or null once the thing has ended by itself.
export function confirmDelete({ question, verb, path, losses }) {
  asked = { path, losses, isSent: false };
  setText($("#question"), question);
  setText($("#proceed"), verb);
  setText($("#failure"), "");
  refreshConfirmation();
  $("#confirm").showModal();
}

export function refreshConfirmation() {
  if (!asked || asked.isSent) return;
  const losses = asked.losses();
  const lines = losses ?? ["It has already ended."];
  resize($("#losses"), lines.length, () => document.createElement("li"));
  lines.forEach((line, n) => setText($("#losses").children[n], line));
  $("#proceed").disabled = !losses;
  setText($("#cancel"), losses ? "Cancel" : "Close");
}

export function closeConfirmation() {
  asked = null;
  $("#confirm").close();
  for (const part of ["#question", "#losses", "#failure"]) $(part).replaceChildren();
}

async function refusalOf(path) {
  try {
    const response = await request("DELETE", path);
    if (response.ok) return "";
    const body = await response.json().catch(() => null);
    return `Refused: ${body?.error?.message ?? `the server answers ${response.status}`}`;
  } catch {
    return "No answer from the server. It may still carry this out.";
  }
}

$("#cancel").addEventListener("click", closeConfirmation);
$("#confirm").addEventListener("cancel", closeConfirmation);
$("#proceed").addEventListener("click", async () => {
  const mine = asked;
  mine.isSent = $("#proceed").disabled = true;
  setText($("#cancel"), "Close"); // it is too late to cancel
  setText($("#failure"), "");
  $("#cancel").focus();
  const refusal = await refusalOf(mine.path);
  if (asked !== mine) return;
  if (!refusal) return closeConfirmation();
  mine.isSent = false;
  setText($("#failure"), refusal);
  refreshConfirmation();
});
