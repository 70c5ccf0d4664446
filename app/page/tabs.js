// The tabs, whose choice is kept in the address. An element's data-views names the views that it belongs to.

import { byId, movedBy } from "./dom.js";

// With the slash it is no element's id, so the browser moves neither the scroll nor the focus.
const fragmentOf = (view) => `#/${view}`;

/** Keeps the tabs of `views`, and returns a function that opens one by its name. */
export function setUpTabs(views, onOpen) {
  const list = document.querySelector("[role=tablist]");
  const tabs = views.map((view) => byId(`${view}-tab`));
  list.replaceChildren(...tabs);
  list.hidden = false;

  function open(view) {
    for (const tab of tabs) {
      tab.ariaSelected = `${tab.value === view}`;
      tab.tabIndex = tab.value === view ? 0 : -1;
    }
    for (const part of document.querySelectorAll("[data-views]")) {
      part.hidden = !part.dataset.views.split(" ").includes(view);
    }
    byId("panel").setAttribute("aria-labelledby", `${view}-tab`);
    history.replaceState(null, "", fragmentOf(view));
    onOpen(view);
  }

  function focusAndOpen(view) {
    byId(`${view}-tab`).focus();
    open(view);
  }

  tabs.forEach((tab, index) => {
    tab.onclick = () => open(tab.value);
    tab.onkeydown = (event) => {
      const target = movedBy(event, index, tabs.length);
      if (target !== undefined) focusAndOpen(views[target]);
    };
  });
  onhashchange = () => open(views.find((view) => location.hash === fragmentOf(view)) ?? views[0]);
  onhashchange();
  return focusAndOpen;
}
