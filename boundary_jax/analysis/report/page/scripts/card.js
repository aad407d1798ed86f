// A card shows one rollout: its outcome, the reasons for its reward, and its text.
"use strict";

const ENDINGS = {
  length: "ran out of tokens",
  budget: "ran out of searches",
  no_action: "stopped with no search or answer",
};

function explainReward({ reward, parts }) {
  const changes = Object.entries(parts);
  const correctness = reward - changes.reduce((sum, [, change]) => sum + change, 0);
  const terms = changes.map(([name, change]) => ` ${signed(change)} ${name.replaceAll("_", " ")}`);
  return `Reward ${reward.toFixed(2)}${terms.length ? ` = ${correctness.toFixed(2)} correctness${terms.join("")}` : ""}`;
}

function explainAdvantage({ greedy, advantage, decisions }) {
  if (greedy) return "greedy, and so outside the RL loss";
  if (decisions.length) return ""; // Each span has an advantage of its own, and the rollout's is not used.
  return advantage === null ? "outside the RL loss" : `advantage ${signed(advantage)}`;
}

function card(rollout, texts, split) {
  const answer = ["right", "wrong"].includes(rollout.outcome) ? `: ${rollout.prediction.trim()}` : "";
  const facts = [
    counted(rollout.tool_calls, "search", "searches"),
    split === "train" && explainAdvantage(rollout),
    ENDINGS[rollout.ending],
  ];
  return make(
    "div",
    `card ${rollout.outcome}${rollout.target ? " chosen" : ""}`,
    rollout.target ? make("span", "target", "target: imitated") : "",
    make("div", "verdict", rollout.outcome + answer),
    make("div", "reward", explainReward(rollout)),
    make("div", "note", facts.filter(Boolean).join(" · ")),
    ...rollout.broken.map((rule) => make("div", "broken", rule)),
    rollout.decisions.length ? decisionTree(rollout.decisions) : "",
    make("div", "spans", ...rollout.spans.map(([author, text]) => make("div", author, texts[text].trim()))),
  );
}
