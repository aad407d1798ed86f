// The filters choose groups. Their choices come from all runs, so no filter clears another.
"use strict";

const OUTCOMES = ["right", "wrong", "abstained", "malformed"];
const NO_BONUS = "none";
const filterForm = byId("filters");

function setUpFilters() {
  const distinct = (values) => [...new Set(values)].filter((value) => value !== null);
  const ascending = (values) => distinct(values).sort((a, b) => a - b);
  const squares = questions.flatMap((question) => question.squares);
  const choices = {
    split: distinct(allGroups.map((group) => group.split)),
    run: index.runs,
    step: ascending(allGroups.map((group) => group.step)),
    label: distinct(allGroups.map((group) => group.label)).sort(),
    outcome: OUTCOMES,
    searches: ascending(squares.map((square) => square.searches)),
    bonus: [...distinct(squares.flatMap((square) => square.bonuses)).sort(), NO_BONUS],
  };
  for (const [name, values] of Object.entries(choices)) {
    filterForm.elements[name].append(new Option("any", ""), ...values.map((value) => new Option(value, value)));
  }

  filterForm.addEventListener("submit", (event) => event.preventDefault());
  filterForm.addEventListener("input", ({ target: { name, value } }) => {
    const state = { ...readState(), [name]: value };
    changeState({ [name]: value, open: keptOpen(state)?.id }, { replace: name === "question" });
  });
  byId("clear").addEventListener("click", () => changeState(Object.fromEntries(FILTERS.map((name) => [name, ""]))));
}

/** After a filter changes, the open group stays if it still matches, or else another of its question's takes over. */
function keptOpen(state) {
  const open = allGroups.find((group) => group.id === state.open);
  const others = matchingGroups(state).filter((group) => group.question === open?.question);
  return others.includes(open) ? open : others[0];
}

function showFilters(state) {
  for (const name of FILTERS) {
    const control = filterForm.elements[name];
    // A link may name a value that this page lacks. The control must still show why nothing matches.
    if (control.options && ![...control.options].some((option) => option.value === state[name])) {
      control.append(new Option(state[name], state[name]));
    }
    if (control.value !== state[name]) control.value = state[name];
  }
}

/** One and the same rollout must have the outcome, the searches and the bonus. */
function matchingGroups(state) {
  const words = folded(state.question);
  const allows = (name, value) => !state[name] || state[name] === String(value);
  const allowsSquare = ({ outcome, searches, bonuses }) =>
    allows("outcome", outcome) &&
    allows("searches", searches) &&
    (bonuses.length ? bonuses : [NO_BONUS]).some((bonus) => allows("bonus", bonus));
  const anySquare = !(state.outcome || state.searches || state.bonus);
  return allGroups.filter(
    (group) =>
      ["split", "run", "step", "label"].every((name) => allows(name, group[name])) &&
      group.question.folded.includes(words) &&
      (anySquare || group.squares.some(allowsSquare)),
  );
}
