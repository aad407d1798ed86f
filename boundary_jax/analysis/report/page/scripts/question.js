// The open question shows all of its visits, and then what each run did at the open one, side by side.
"use strict";

const VARIANTS = new Map([["search", "With search"], ["no_search", "Probe, without search"]]);
let shownGroup = null;

/** The open group comes first. Each other run gives its group that is nearest in steps, in the same split. */
function comparedGroups(open) {
  const distance = (group) => Math.abs(group.step - open.step);
  const near = open.question.groups.filter((group) => group.split === open.split).sort((a, b) => distance(a) - distance(b));
  const others = index.runs.filter((run) => run !== open.run).map((run) => near.find((group) => group.run === run));
  return [open, ...others.filter(Boolean)];
}

function visitButton(group, open) {
  const [only, ...more] = group.squares;
  const words = group.label ?? (only && !more.length ? counted(only.searches, "search", "searches") : "");
  const button = make("button", "", ...drawSquares(group), ` ${words}`);
  // Tab passes over the visits, since the arrow keys of the list reach them too.
  Object.assign(button, { tabIndex: -1, ariaCurrent: String(group === open), title: titleOf(group) });
  button.addEventListener("click", () => changeState({ open: group.id }));
  return button;
}

function visitTable(open) {
  const runs = index.runs.filter((run) => open.question.groups.some((group) => group.run === run));
  const rows = new Map();
  for (const group of open.question.groups.toSorted((a, b) => bySplit(b, a) || a.step - b.step)) {
    const title = `${group.split}, step ${group.step}`;
    rows.set(title, [...(rows.get(title) ?? []), group]);
  }
  const body = [...rows].map(([title, groups]) => {
    const cell = (run) => make("td", "", ...groups.filter((group) => group.run === run).map((g) => visitButton(g, open)));
    return make("tr", "", make("th", "", title), ...runs.map(cell));
  });
  const header = make("tr", "", ...["Visit", ...runs].map((text) => make("th", "", text)));
  const box = make("div", "", make("table", "", make("thead", "", header), make("tbody", "", ...body)));
  box.id = "visits";
  return box;
}

function kindOf({ variant, frozen }) {
  const kind = VARIANTS.get(variant) ?? `With search, under the prompt “${variant}”`;
  return frozen ? `${kind}, by the frozen model` : kind;
}

function groupColumn(group, { groups, texts }) {
  const { reason, rollouts } = groups[group.place];
  // The reason for a counterfactual label already says what it means.
  const meaning = Object.hasOwn(index.labels, group.label) && !rollouts[0].decisions.length ? index.labels[group.label] : "";
  const column = make("div", "group", make("h3", "", titleOf(group)));
  if (group.label) column.append(make("p", "note", "Label ", make("b", "", group.label), `. ${meaning} ${reason}`));
  for (const kind of new Set(rollouts.map(kindOf))) {
    const cards = rollouts.filter((rollout) => kindOf(rollout) === kind).map((r) => card(r, texts, group.split));
    column.append(group.split === "train" ? make("h4", "", kind) : "", make("div", "cards", ...cards));
  }
  return column;
}

async function showQuestion(open) {
  const pane = byId("question");
  if (open === shownGroup) return;
  shownGroup = open;
  pane.ariaBusy = "true";
  const archive = open && (await unpack(open.question));
  if (open !== shownGroup) return; // Another group was opened meanwhile.
  pane.ariaBusy = "false";
  if (!open) return pane.replaceChildren();

  const { golds } = archive.groups[open.place];
  const scrolled = byId("visits")?.scrollTop ?? 0;
  const visits = visitTable(open);
  pane.replaceChildren(
    make("h2", "", open.question.text),
    make("p", "note", golds.length ? `Gold: ${golds.join("; ")}` : "It is marked unanswerable, so abstaining is right."),
    visits,
    make("div", "groups", ...comparedGroups(open).map((group) => groupColumn(group, archive))),
  );
  visits.scrollTop = scrolled;
  reveal(visits, visits.querySelector("[aria-current=true]"));
}
