// A counterfactual rollout is a tree: each decision branches three ways, and a search leads to the next decision.
"use strict";

const ACTIONS = ["answer", "abstain", "search"];

function branchTitle(action, decision) {
  if (action === "search") return decision.query ? `search “${decision.query}”` : "search";
  if (action === "abstain") return "abstain";
  return decision.draft === null ? "no answer" : `answer “${decision.draft.trim()}” (${decision.right ? "right" : "wrong"})`;
}

function branchValues(action, { expected, earned }) {
  const values = make("div", "values", action in expected ? `expected ${signed(expected[action])}` : "");
  if (action in earned) {
    const best = earned[action] === Math.max(...Object.values(earned));
    values.append(values.textContent && " · ", make("span", best ? "best" : "", `earned ${signed(earned[action])}`));
  }
  return values;
}

/** `reached` tells whether the agent came this way. Training also plays out searches that it did not choose. */
function decisionTree(decisions, depth = 0, reached = true) {
  const decision = decisions[depth];
  const goesOn = depth + 1 < decisions.length;
  const branches = ACTIONS.filter(
    (action) => action in decision.expected || action in decision.earned || action === decision.action,
  ).map((action) => {
    const taken = reached && action === decision.action;
    const title = make("div", "branch", branchTitle(action, decision), taken ? " ←\u00a0taken" : "");
    const branch = make("li", taken ? "taken" : "", title, branchValues(action, decision));
    if (action === "search" && goesOn) branch.append(decisionTree(decisions, depth + 1, taken));
    return branch;
  });
  const state = decision.confidence === null ? "the rollout broke off" : `confidence ${decision.confidence.toFixed(2)}`;
  const title = make("div", "decision", `Decision ${depth + 1}${reached ? "" : ", only explored"}: ${state}`);
  return make("div", depth ? "subtree" : "tree", title, make("ul", "", ...branches));
}
