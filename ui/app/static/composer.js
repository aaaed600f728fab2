// The composer. Typing never waits for the server, which only suggests and takes what is sent.

import { byId, emit, on, request } from "./connection.js";
import { all, listen } from "./controls.js";
import { deliverer } from "./delivery.js";
import * as drafts from "./drafts.js";
import { editorContext } from "./editor.js";

const IMAGE_TYPES = /^image\/(png|jpeg|gif|webp)$/;
const MAX_TEXT = 2 ** 20;
const MAX_IMAGES = 40 * 2 ** 20; // Of all of a message's images, as addresses.

/** @type {HTMLTextAreaElement | null} */
let field = null;
let key = ""; // Of the draft that is shown.
let thread = "";
/** @type {string[]} */
let images = [];
let selected = 0; // Among the suggestions.
let asked = ""; // The text for which they were requested.
let recalled = -1; // How far back the shown prompt is, or -1 for the user's own draft.

on("frame", () => {
  const form = byId("composer");
  const [lastField, lastKey, lastThread] = [field, key, thread];
  field = /** @type {HTMLTextAreaElement | null} */ (byId("draft"));
  ({ key = "", thread = "" } = form?.dataset ?? {});
  if (!field) return;
  // A new thread gets a key of its own with its first turn.
  if (key !== lastKey && thread === lastThread) {
    drafts.move(lastKey, key).then(showDraft);
    emit("drafts-moved", { from: lastKey, to: key });
  }
  if (key !== lastKey || field !== lastField) {
    [asked, recalled] = ["", -1];
    showImages([]);
    showDraft();
    if (matchMedia("(pointer: fine)").matches) field.focus();
  }
  // The element that had the focus, such as a dialog or a question, may have gone. Other scripts
  // get the frame first, since the review pane puts a comment back with its focus.
  queueMicrotask(() => {
    if (document.activeElement === document.body && hadFocus?.isConnected === false) field?.focus();
  });
  showSelection();
});

/** @type {Element | null} */
let hadFocus = null;
listen("focusin", "*", (element) => {
  hadFocus = element;
});

async function showDraft() {
  const shown = key;
  if (field && field.value !== drafts.loadText(key)) field.value = drafts.loadText(key);
  const saved = await drafts.loadImages(key);
  if (shown === key) showImages(saved);
}

// Another window has changed the same draft.
addEventListener("storage", (event) => event.key === `draft:${key}` && showDraft());
drafts.imageChanges.onmessage = ({ data }) => data === key && showDraft();

/** @param {string} text */
function setText(text) {
  if (field) field.value = text;
  drafts.saveText(key, text);
}

/** @param {string[]} urls */
function setImages(urls) {
  showImages(urls);
  drafts.saveImages(key, urls);
}

/** @param {string[]} urls */
function showImages(urls) {
  images = urls;
  const buttons = urls.map((src, place) => {
    const button = document.createElement("button");
    Object.assign(button, { type: "button", title: "Remove this image" });
    button.append(Object.assign(new Image(), { src, alt: `Remove image ${place + 1}` }));
    button.onclick = () => setImages(images.toSpliced(place, 1));
    return button;
  });
  byId("attachments")?.replaceChildren(...buttons);
}

/** @param {Iterable<File>} files */
function attach(files) {
  for (const file of files) {
    const reader = new FileReader();
    reader.onload = () => {
      const urls = [...images, String(reader.result)];
      if (urls.join("").length < MAX_IMAGES) setImages(urls);
      else emit("toast", { text: "The images of one message may take 30 MB in all." });
    };
    if (IMAGE_TYPES.test(file.type)) reader.readAsDataURL(file);
    else emit("toast", { text: `${file.name} is not a PNG, JPEG, GIF or WebP image.` });
  }
}

listen("click", "#attach", () => byId("image-files")?.click());
listen("change", "#image-files", (input) => {
  attach([...input.files]);
  input.value = "";
});
listen("paste", "#draft", (_, event) => {
  // Cells of a spreadsheet come as a picture too, but their text is what is meant.
  if (event.clipboardData?.files.length && !event.clipboardData.types.includes("text/plain")) {
    event.preventDefault();
    attach(event.clipboardData.files);
  }
});
listen("dragover", "#conversation", (_, event) => event.preventDefault());
listen("drop", "#conversation", (_, event) => {
  if (!event.dataTransfer?.files.length) return;
  event.preventDefault();
  attach(event.dataTransfer.files);
});

const deliver = deliverer("send", async ({ copy, origin }, isTaken) => {
  await drafts.move(copy, isTaken ? null : origin);
  if (!isTaken) showDraft();
});

/** @param {boolean} queue */
function send(queue) {
  // A space at the start stays, since it makes a message of what would be a command.
  const draft = { text: field?.value.trimEnd() ?? "", images };
  if (!(draft.text || images.length)) return;
  if (draft.text.length > MAX_TEXT)
    return emit("toast", {
      text: "A message may have a million characters. Put the rest in a file.",
    });
  [asked, recalled] = ["", -1];
  setText("");
  setImages([]);
  toEnd();
  const copy = `sending:${crypto.randomUUID()}`;
  drafts.saveText(copy, draft.text);
  drafts.saveImages(copy, draft.images);
  deliver({ ...draft, ...editorContext(), thread, queue }, { copy, origin: key });
}

listen("submit", "#composer", (_, event) => {
  event.preventDefault();
  send(event.submitter?.id === "queue-it");
  field?.focus();
});

on("restore", async ({ receipt, ...draft }) => {
  await drafts.prepend(key, draft);
  request("confirm", { receipt });
  showDraft();
});
on("withdrawn", async ({ name, draftKey }) => {
  const isOfQuestion = (/** @type {string} */ each) => `${each}:`.startsWith(`field:${name}:`);
  const fields = Object.keys(localStorage).filter(isOfQuestion).sort();
  const texts = fields.map((each) => localStorage.getItem(each)).filter(Boolean);
  for (const each of fields) localStorage.removeItem(each);
  if (!texts.length) return;
  // A space keeps an answer such as a path from being taken for a command.
  const text = texts.join("\n").replace(/^(?=[!/])/, " ");
  await drafts.prepend(draftKey, { text, images: [] });
  showDraft();
});
on("insert", ({ text }) => replaceBeforeCaret(0, text));
on("erase", () => replaceBeforeCaret(beforeCaret().match(/.$/su)?.[0].length ?? 0, ""));

const beforeCaret = () => field?.value.slice(0, field.selectionStart) ?? "";

/**
 * @param {number} length
 * @param {string} text
 */
function replaceBeforeCaret(length, text) {
  field?.focus();
  field?.setRangeText(text, field.selectionStart - length, field.selectionEnd, "end");
  field?.dispatchEvent(new Event("input", { bubbles: true }));
}

/** @param {string} before */
function suggest(before) {
  if (before !== asked) request("complete", { before });
  [asked, selected] = [before, 0];
  showSelection();
}

listen("input", "#draft", ({ value }) => {
  recalled = -1;
  drafts.saveText(key, value);
  suggest(/(^|\s)[@$/]\S*$/.test(beforeCaret().slice(-1000)) ? beforeCaret() : "");
});

/** The suggestions, unless the user has typed on since they were made. */
function options() {
  const word = byId("suggestions")?.dataset.word;
  return asked && word && beforeCaret().endsWith(word) ? all("#suggestions [role=option]") : [];
}

function showSelection() {
  const shown = all("#suggestions [role=option]");
  for (const [place, option] of shown.entries()) option.ariaSelected = String(place === selected);
  shown[selected]?.scrollIntoView({ block: "nearest" });
  field?.setAttribute("aria-activedescendant", shown[selected]?.id ?? "");
}

/** @param {string | undefined} text */
const accept = (text) =>
  replaceBeforeCaret(byId("suggestions")?.dataset.word?.length ?? 0, text ?? "");

listen("mousedown", "#suggestions [role=option]", (option, event) => {
  event.preventDefault();
  if (options().length) accept(option.dataset.tab);
});

/** @param {number} back */
async function recall(back) {
  const text = back < 0 ? "" : (await request("recall", { back })).value;
  if (typeof text !== "string" || (recalled < 0 && field?.value)) return;
  recalled = back;
  setText(text);
}

listen("keydown", "#draft", ({ value }, event) => {
  const [name, choices] = [event.key, options()];
  const step = { ArrowUp: -1, ArrowDown: 1 }[name];
  const chosen = choices[selected]?.dataset;
  if (event.isComposing || event.shiftKey || (event.altKey && name !== "Enter")) return;
  if (chosen && step) {
    selected = (selected + step + choices.length) % choices.length;
    showSelection();
  } else if (chosen && (name === "Tab" || name === "Enter")) {
    accept(name === "Tab" ? chosen.tab : chosen.text);
    // A command runs at once, as in the terminal.
    if (name === "Enter" && value.startsWith("/") && !/\s/.test(value)) send(event.altKey);
  } else if (name === "Enter") send(event.altKey);
  else if (name === "Escape" && byId("suggestions")) suggest("");
  else if (name === "Escape") byId("stop")?.click();
  else if (step && (recalled >= 0 || (step < 0 && !value))) recall(recalled - step);
  else return;
  event.preventDefault();
});

// The conversation scrolls from its end, where its position is 0.
const toEnd = () => all(".from-end")[0]?.scrollTo({ top: 0 });
listen("click", "#to-end", toEnd);
const showPosition = () => {
  const isAway = (all(".from-end")[0]?.scrollTop ?? 0) < -200;
  document.documentElement.classList.toggle("scrolled-up", isAway);
};
listen("scroll", ".from-end", showPosition);
addEventListener("hashchange", () => document.documentElement.classList.remove("scrolled-up"));
