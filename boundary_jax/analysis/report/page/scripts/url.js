// The URL's fragment is the page's only state, so a reload, a link and Back all show the same thing.
"use strict";

const VIEWS = ["overview", "rewards", "rollouts", "terms"];
const FILTERS = ["split", "run", "step", "label", "outcome", "searches", "bonus", "question"];
const stateChanges = new EventTarget();

function readState() {
  const given = new URLSearchParams(location.hash.slice(1));
  const state = Object.fromEntries([...FILTERS, "open"].map((key) => [key, given.get(key) ?? ""]));
  const implied = Object.values(state).some(Boolean) ? "rollouts" : "overview";
  return { view: VIEWS.includes(given.get("view")) ? given.get("view") : implied, ...state };
}

/** With `replace`, the change gets no entry of its own in the history, as suits a key press. */
function changeState(changes, { replace = false } = {}) {
  const entries = Object.entries({ ...readState(), ...changes }).filter(([, value]) => value);
  const fragment = `#${new URLSearchParams(entries)}`;
  if (fragment !== location.hash) history[replace ? "replaceState" : "pushState"](null, "", fragment);
  stateChanges.dispatchEvent(new Event("change"));
}
