// The list shows the groups that match, a page at a time. It is one stop for Tab, and the arrow keys move within it.
"use strict";

const PAGE_SIZE = 100;
let listed = { matches: [], place: -1, first: 0 };
let foldedLeftOut = null;

const titleOf = (group) => `${group.run} · ${group.split} · step ${group.step}`;

function drawSquares(group) {
  return group.squares.map(({ outcome, searches }) => {
    const square = make("span", `square ${outcome}`);
    square.role = "img";
    square.title = `${outcome}, ${counted(searches, "search", "searches")}`;
    return square;
  });
}

function listEntry(group, place) {
  const facts = make("small", "", [titleOf(group), group.label].filter(Boolean).join(" · "), " ");
  facts.append(make("span", "key", ...drawSquares(group)));
  const entry = make("div", "", make("div", "text", group.question.text), facts);
  Object.assign(entry, { id: `match-${place}`, role: "option", ariaSelected: String(place === listed.place) });
  entry.addEventListener("click", () => {
    changeState({ open: group.id });
    bringQuestionIntoView();
  });
  return entry;
}

function leftOutNote(words) {
  if (!words) return "";
  foldedLeftOut ??= index.leftOut.map(folded);
  const found = index.leftOut.filter((_, place) => foldedLeftOut[place].includes(words));
  const remedy = "Write the report again with --question=WORDS to include it.";
  if (found.length) {
    const more = found.length > 1 ? `, with ${counted(found.length - 1, "other match", "other matches")}` : "";
    return `“${found[0]}” was left out of this page${more}. ${remedy}`;
  }
  if (!index.unnamed) return "";
  return `It may be among the ${counted(index.unnamed, "question")} that the page had no room even to name. ${remedy}`;
}

function showList(matches, open, state) {
  const place = matches.indexOf(open);
  const first = Math.floor(Math.max(0, place) / PAGE_SIZE) * PAGE_SIZE;
  const page = matches.slice(first, first + PAGE_SIZE);
  listed = { matches, place, first };

  const asked = counted(new Set(matches.map((group) => group.question)).size, "question");
  const range = page.length < matches.length ? ` These are ${first + 1} to ${first + page.length}.` : "";
  byId("count").textContent = `${counted(matches.length, "group matches", "groups match")}, of ${asked}.${range}`;
  byId("left-out").textContent = leftOutNote(folded(state.question));
  byId("pages").hidden = !range;
  byId("previous").disabled = first === 0;
  byId("next").disabled = first + PAGE_SIZE >= matches.length;

  const list = byId("list");
  list.replaceChildren(...page.map((group, offset) => listEntry(group, first + offset)));
  list.setAttribute("aria-activedescendant", place < 0 ? "" : `match-${place}`);
  if (place >= 0) reveal(list, byId(`match-${place}`));
}

function bringQuestionIntoView() {
  const { top } = byId("question").getBoundingClientRect();
  if (top < 0 || top > innerHeight / 2) byId("question").scrollIntoView();
}

function setUpList() {
  function openMatch(place, options) {
    const group = listed.matches[Math.max(0, Math.min(listed.matches.length - 1, place))];
    if (group) changeState({ open: group.id }, options);
  }

  byId("previous").addEventListener("click", () => openMatch(listed.first - PAGE_SIZE));
  byId("next").addEventListener("click", () => openMatch(listed.first + PAGE_SIZE));
  byId("list").addEventListener("keydown", (event) => {
    const moves = { ArrowUp: -1, ArrowDown: 1, PageUp: -PAGE_SIZE, PageDown: PAGE_SIZE, Home: -Infinity, End: Infinity };
    if (event.key === "Enter") {
      byId("question").focus({ preventScroll: true });
      bringQuestionIntoView();
    } else if (event.key in moves) {
      event.preventDefault();
      openMatch(listed.place + moves[event.key], { replace: true });
      if (byId("question").getBoundingClientRect().top < 0) bringQuestionIntoView();
    }
  });
}
