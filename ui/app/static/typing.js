// Keeps what the user types from going astray while the page changes.

import { byId, on } from "./connection.js";
import { listen } from "./controls.js";
import * as drafts from "./drafts.js";

const PAUSE_MS = 1000; // After this long without a character, the user has stopped typing.

/** @param {KeyboardEvent} event */
const isCharacter = ({ key, altKey, ctrlKey, metaKey }) =>
  [...key].length === 1 && !(metaKey || altKey !== ctrlKey); // Both together are AltGr.

/**
 * The key of the draft that belongs to an address, if that has a composer.
 * @param {string} hash
 */
function draftAt(hash) {
  const [, page, subject, query] = hash.match(/^#\/(new|thread)\/?([^?]*)\??(.*)/) ?? [];
  const folder = new URLSearchParams(query).get("cwd");
  return page === "new" && folder ? `new:${folder}` : (subject ?? "");
}

/** The key of the draft that is shown, or else the name of the page. It is empty during a load. */
const shown = () =>
  byId("composer")?.dataset.key ?? byId("window")?.dataset.page?.replace("thread/", "") ?? "";

// From a click on a thread until it is drawn, text goes to that thread's draft.
let [leaving, coming] = ["", ""];

listen("click", "a[href^='#']", (link) => {
  [leaving, coming] = [shown(), draftAt(link.hash)];
  if (coming === leaving) coming = "";
});
on("frame", () => {
  if (shown() && shown() !== leaving) coming = "";
});
addEventListener("hashchange", () => {
  if (coming !== draftAt(location.hash)) coming = "";
});

/** @param {Event} event */
const isAhead = ({ target }) =>
  coming &&
  coming === draftAt(location.hash) &&
  !(target instanceof Element && target.matches("input, textarea:not(#draft), dialog *"));

/**
 * @param {Event} event
 * @param {(text: string) => string} change
 */
function typeAhead(event, change) {
  drafts.saveText(coming, change(drafts.loadText(coming)));
  event.preventDefault();
  event.stopPropagation();
}

addEventListener(
  "keydown",
  (event) => {
    if (!isAhead(event)) return;
    if (isCharacter(event)) typeAhead(event, (text) => text + event.key);
    else if (event.key === "Backspace") typeAhead(event, (text) => text.replace(/.$/su, ""));
    // It would send the draft of the thread that is being left.
    else if (event.key === "Enter" && event.target === byId("draft")) typeAhead(event, String);
  },
  true,
);
addEventListener(
  "paste",
  (event) => isAhead(event) && typeAhead(event, (t) => t + event.clipboardData?.getData("text")),
  true,
);

// A dialog may open in mid-sentence. The next space or Enter is then no answer to it.
let typedAt = -PAUSE_MS;
listen("keydown", "*", (element, event) => {
  const isTyping = event.timeStamp - typedAt < PAUSE_MS;
  if (isTyping && [" ", "Enter"].includes(event.key) && element.matches("[data-modal] button"))
    event.preventDefault();
  if (isCharacter(event)) typedAt = event.timeStamp;
  else if (!["Shift", "Backspace"].includes(event.key)) typedAt = -PAUSE_MS;
});
