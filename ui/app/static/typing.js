// Keeps what the user types from going astray while the page changes.

import { byId, emit } from "./connection.js";
import { all, listen } from "./controls.js";
import * as drafts from "./drafts.js";

const PAUSE_MS = 1000; // After this long without a character, the user has stopped typing.

/** @param {KeyboardEvent} event */
const isCharacter = ({ key, altKey, ctrlKey, metaKey }) =>
  [...key].length === 1 && !(metaKey || altKey !== ctrlKey); // Both together are AltGr.

/** The key of the draft of the thread that the address names, unless that is shown already. */
function comingDraft() {
  const [, page, id, query] = location.hash.match(/^#\/(new|thread)\/?([^?]*)\??(.*)/) ?? [];
  if (!page) return "";
  const [shownPage, shownKey] = [byId("window")?.dataset.page, byId("composer")?.dataset.key];
  if (page === "thread") return shownPage === `thread/${id}` || shownKey === id ? "" : id;
  const folder = new URLSearchParams(query).get("cwd");
  // A new thread gets a key of its own with its first turn, a moment before its address changes.
  const hasBegun = shownPage === "new/" && !shownKey?.startsWith("new:");
  return !folder || hasBegun || shownKey === `new:${folder}` ? "" : `new:${folder}`;
}

/**
 * From a click on a thread until it is drawn, text goes to that thread's draft.
 * @param {Event} event
 */
const isAhead = ({ target }) =>
  comingDraft() &&
  !(target instanceof Element && target.matches("input, button, textarea:not(#draft), dialog *"));

/**
 * @param {Event} event
 * @param {(text: string) => string} change
 */
function typeAhead(event, change) {
  const key = comingDraft();
  drafts.saveText(key, change(drafts.loadText(key)));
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

const TAKES_TEXT = "textarea, select, input:not([type=checkbox], [type=radio])";

/**
 * Whether text would be dropped, since it is entered outside every field.
 * @param {Element} element
 */
const isAstray = (element) => byId("draft") && !element.matches(TAKES_TEXT);

/**
 * Focuses the field that should get such text. Behind a dialog, the composer cannot be focused.
 * @returns {boolean} False if the text is for the composer behind a dialog.
 */
function focusField() {
  const dialog = all("dialog[open]").at(-1);
  const field = dialog ? all(`:is(${TAKES_TEXT}):not([hidden])`, dialog)[0] : byId("draft");
  field?.focus();
  return Boolean(field);
}

// A dialog may open in mid-sentence. The sentence goes on in the draft, and neither a space in it
// nor the Enter that follows at once is an answer.
let typedAt = -PAUSE_MS;
let isInSentence = false;
listen("keydown", "*", (element, event) => {
  const isTyping = event.timeStamp - typedAt < PAUSE_MS;
  const isBehind = isInSentence && element.closest("[data-modal]");
  const isText = isCharacter(event) && (event.key !== " " || isBehind);
  if (isBehind && isTyping && event.key === "Enter" && element.matches("button")) {
    event.preventDefault();
  } else if (isAstray(element) && (isText || (isBehind && event.key === "Backspace"))) {
    if (!focusField()) {
      event.preventDefault();
      emit(isText ? "insert" : "erase", { text: event.key });
    }
  }
  if (isText || (isCharacter(event) && element.matches(TAKES_TEXT))) {
    [typedAt, isInSentence] = [event.timeStamp, true];
  } else if (!["Shift", "Backspace"].includes(event.key)) isInSentence = false;
});
listen("pointerdown", "*", () => {
  isInSentence = false;
});
listen("paste", "*", (element, event) => {
  if (isAstray(document.activeElement ?? element) && !focusField())
    emit("insert", { text: event.clipboardData?.getData("text") ?? "" });
});
