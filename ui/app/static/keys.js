// The keys that work anywhere, and the arrows within a list. panes.html lists them for the user.

import { byId, on } from "./connection.js";
import { all, listen } from "./controls.js";

const root = document.documentElement;
/** @type {Record<string, number>} */
const STEPS = { ArrowUp: -1, ArrowDown: 1 };

/** @type {Record<string, () => void>} */
const WITH_ALT = {
  KeyN: () => byId("new-thread")?.click(),
  KeyI: () => byId("goes-inbox")?.click(),
  KeyA: () => all(".card :is(footer button, fieldset input, select)")[0]?.focus(),
  KeyM: () => byId("draft")?.focus(),
  ArrowUp: () => switchThread(-1),
  ArrowDown: () => switchThread(1),
};

/** @param {number} step */
function switchThread(step) {
  const links = all("[data-thread-link]");
  // The address changes at once, and the sidebar's mark only with the next frame.
  const address = location.hash.split("?")[0];
  const present = links.findIndex((link) => link.getAttribute("href")?.split("?")[0] === address);
  links.at(present < 0 ? Math.min(step, 0) : (present + step) % links.length)?.click();
}

function search() {
  root.classList.add("drawer-open");
  byId("search")?.focus();
}
on("search", search);

addEventListener("keydown", (event) => {
  const { altKey, ctrlKey, metaKey, shiftKey, code } = event;
  if (event.defaultPrevented || shiftKey || document.querySelector("dialog[open]")) return;
  const shortcut = altKey && !ctrlKey && !metaKey && WITH_ALT[code];
  if (shortcut) shortcut();
  else if ((ctrlKey || metaKey) && event.key === "k") search();
  else if (event.key === "Escape") return back();
  else return;
  event.preventDefault();
});

function back() {
  root.classList.remove("drawer-open");
  if (document.activeElement?.closest("#pane") && !document.activeElement.matches("textarea"))
    all("#pane [data-close]")[0]?.click();
}

listen("keydown", "[data-list]", (list, event) => {
  const step = STEPS[event.key];
  if (!step || event.altKey || event.target instanceof HTMLTextAreaElement) return;
  const stops = all("a.row, .menu > a, button:not(.square), input", list).filter((each) =>
    each.checkVisibility(),
  );
  const present = stops.indexOf(/** @type {HTMLElement} */ (event.target));
  stops.at((present + step) % stops.length)?.focus();
  event.preventDefault();
});

listen("keydown", "#search", (_, event) => {
  if (event.key === "Enter") all("[data-thread-link]")[0]?.click();
});
