// Asks the gateway every two seconds, and asks the viewer for a key when the gateway wants one.

import { element, show } from "./elements.js";
import { clock } from "./numbers.js";
import { clear, draw } from "./sections.js";

const EVERY_MS = 2000;
const PATIENCE_MS = 10000;
const KEY_NAME = "jetfarm-key";

const at = (id) => document.getElementById(id);
let [span, paused, locked, latest, timer, turn] = ["15m", false, false, null, 0, 0];
let key = stored(() => sessionStorage.getItem(KEY_NAME));

// A browser may forbid storage. The key then lasts until the page is loaded again.
function stored(use) {
  try {
    return use();
  } catch {
    return null;
  }
}

function keep(given) {
  key = given;
  stored(() => (key ? sessionStorage.setItem(KEY_NAME, key) : sessionStorage.removeItem(KEY_NAME)));
}

function say(word, tone, notices = []) {
  at("state").className = `state ${tone}`;
  show(at("state"), document.createTextNode(word));
  show(at("notices"), notices.map(({ level, text }) => element("p", { class: `notice ${level}` }, text)));
  document.title = tone === "bad" ? `${word} · jetfarm` : "jetfarm";
}

function display(glance) {
  latest = glance;
  at("farm").hidden = at("controls").hidden = !glance;
  at("farm").classList.remove("stale");
  at("forget").hidden = !key;
  at("viewer").textContent = !glance ? "" : glance.tenant === null ? "All tenants" : `Tenant ${glance.tenant}`;
  if (glance) draw(glance);
  else clear();
}

function lock(refusal) {
  locked = true;
  keep(null);
  display(null);
  say("Locked", "");
  at("door").hidden = false;
  at("refusal").textContent = refusal;
  at("key").focus();
}

function fail(cause) {
  at("farm").classList.add("stale");
  const text = `${cause} ${latest ? `These figures are from ${clock(latest.now_s, "medium")}. ` : ""}Trying again.`;
  say("Not connected", "bad", [{ level: "outage", text }]);
}

async function ask() {
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch(`v1/status?span=${span}`, { headers, signal: AbortSignal.timeout(PATIENCE_MS) });
    return [response.status, await response.json()];
  } catch {
    return [0, null];
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++turn;
  const [status, body] = await ask();
  if (mine !== turn) return; // the span or the key has changed meanwhile
  if (status === 401) return lock(key ? body.error?.message ?? "The key was refused." : "");
  if (!paused && !document.hidden) timer = setTimeout(refresh, EVERY_MS);
  if (body?.error?.code === "keys_unavailable") return fail("The database is not answering, so no key can be checked.");
  if (status !== 200) return fail(body?.error?.message ?? "The gateway is not answering.");
  display(body);
  const levels = body.notices.map((notice) => notice.level);
  if (paused) say("Paused", "", body.notices);
  else if (levels.includes("outage")) say("Outage", "bad", body.notices);
  else say("Live", levels.includes("warning") ? "warn" : "good", body.notices);
}

at("door").onsubmit = (event) => {
  event.preventDefault();
  const given = at("key").value.trim();
  at("key").value = "";
  if (!/^[!-~]{1,200}$/.test(given)) return lock("That is not a key. A key begins with jf-.");
  keep(given);
  locked = false;
  at("door").hidden = true;
  say("Connecting", "");
  refresh();
};

at("forget").onclick = () => {
  clearTimeout(timer);
  turn++;
  lock("");
};

at("pause").onclick = () => {
  paused = !paused;
  at("pause").textContent = paused ? "Resume" : "Pause";
  refresh();
};

const spans = document.querySelectorAll("[data-span]");
for (const button of spans) {
  button.onclick = () => {
    span = button.dataset.span;
    for (const other of spans) other.setAttribute("aria-pressed", other === button);
    refresh();
  };
}

document.onvisibilitychange = () => document.hidden || paused || locked || refresh();
window.onresize = () => latest && draw(latest);
refresh();
