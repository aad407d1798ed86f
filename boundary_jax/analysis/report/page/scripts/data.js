// This script reads the page's data: an index of all groups, and a compressed archive of rollouts for each question.
"use strict";

const SPLITS = ["test", "validation", "train"];
const index = JSON.parse(byId("index").textContent);

/** A search ignores letter case and spacing. */
const folded = (text) => text.normalize("NFKC").toLowerCase().trim().replace(/\s+/g, " ");

const questions = index.questions.map(({ id, text, squares, groups }, number) => {
  const kinds = squares.map(([outcome, searches, bonuses]) => ({ outcome, searches, bonuses }));
  const question = { number, text, folded: folded(text), squares: kinds };
  question.groups = groups.map(([run, split, step, position, label, drawn], place) => ({
    id: [id, run, split, step, position].join("-"),
    run: index.runs[run],
    question,
    place,
    split,
    step,
    label,
    squares: drawn.map((kind) => kinds[kind]),
  }));
  return question;
});

const bySplit = (a, b) => SPLITS.indexOf(a.split) - SPLITS.indexOf(b.split);
const allGroups = questions.flatMap((question) => question.groups).sort((a, b) => bySplit(a, b) || b.step - a.step);

let archives = null;

/** The result has the question's `texts`, and the `groups` that refer to them, each at its `place`. */
function unpack(question) {
  archives ??= byId("archives").textContent.split("\n");
  const bytes = Uint8Array.from(atob(archives[question.number]), (character) => character.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
}
