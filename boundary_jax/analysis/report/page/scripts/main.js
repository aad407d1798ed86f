// This script shows whatever the URL says, when the page opens and each time that the URL changes.
"use strict";

function render() {
  const state = readState();
  for (const view of VIEWS) {
    byId(`${view}-view`).hidden = view !== state.view;
    document.querySelector(`nav [data-view=${view}]`).ariaCurrent = view === state.view ? "page" : null;
  }
  drawCharts(byId(`${state.view}-view`));
  if (state.view !== "rollouts") return;
  const matches = matchingGroups(state);
  const open = allGroups.find((group) => group.id === state.open) ?? matches[0];
  showFilters(state);
  showList(matches, open, state);
  showQuestion(open);
}

for (const link of document.querySelectorAll("a[data-view]")) {
  link.addEventListener("click", (event) => {
    if (event.ctrlKey || event.metaKey) return;
    event.preventDefault(); // The link itself would drop the filters.
    changeState({ view: link.dataset.view });
    scrollTo(0, 0);
  });
}
setUpFilters();
setUpList();
stateChanges.addEventListener("change", render);
addEventListener("hashchange", render);
// This also fires on coming Back, after the browser has restored the controls.
addEventListener("pageshow", () => {
  render();
  if (readState().open) bringQuestionIntoView();
});
