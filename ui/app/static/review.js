// Comments on the lines of the review pane. Until they are sent, only the browser has them.

import { byId, on, request } from "./connection.js";
import { all, listen } from "./controls.js";
import { deliverer } from "./delivery.js";
import { editorContext } from "./editor.js";

/**
 * @typedef {object} Comment
 * @property {string} id
 * @property {string} path
 * @property {number} line
 * @property {boolean} removed
 * @property {string} code
 * @property {string[]} [around] The lines above and below, which tell equal lines apart.
 * @property {string} text
 */

/** Each comment's box. It outlives a frame that takes it out of the document. */
const boxes = new Map();
/** @type {HTMLTextAreaElement | null} */
let typingIn = null;

const storageKey = () => `comments:${byId("review")?.dataset.key}`;

/** @returns {Comment[]} */
const load = (key = storageKey()) => JSON.parse(localStorage.getItem(key) ?? "[]");

/**
 * @param {(comments: Comment[]) => Comment[]} change
 * @param {string} [key]
 */
function save(change, key = storageKey()) {
  const comments = change(load(key));
  if (comments.length) localStorage.setItem(key, JSON.stringify(comments));
  else localStorage.removeItem(key);
  show();
}

/** @param {string} id */
const remove = (id) => save((comments) => comments.filter((comment) => comment.id !== id));

/**
 * The code of the three lines above and below, in the version of the file that has the line.
 * @param {HTMLElement} line
 */
function linesAround(line) {
  const isOfVersion = `.line:not(${line.matches("del") ? "ins" : "del"})`;
  const sides = /** @type {const} */ (["previousElementSibling", "nextElementSibling"]);
  return sides.flatMap((side) => {
    const found = [];
    for (let each = line[side]; each && found.length < 3; each = each[side]) {
      if (each.matches(isOfVersion)) found.push(each.textContent ?? "");
    }
    return [...found, "\n", "\n", "\n"].slice(0, 3); // No line has this text.
  });
}

/**
 * The line may have moved. Of those with its code, it is the one whose neighbours fit best, and
 * then the nearest.
 * @param {Comment} comment
 */
function lineOf({ path, line, removed, code, around = [] }) {
  return all(`#review [data-path="${CSS.escape(path)}"] .line`)
    .filter((each) => each.matches("del") === removed && each.textContent === code)
    .map((each) => ({
      each,
      fit: linesAround(each).filter((text, index) => text === around[index]).length,
      distance: Math.abs(Number(each.dataset.line) - line),
    }))
    .sort((one, other) => other.fit - one.fit || one.distance - other.distance)[0]?.each;
}

/** @param {Comment} comment */
function boxOf({ id, path, line, code }) {
  if (!boxes.has(id)) {
    const template = /** @type {HTMLTemplateElement} */ (byId("comment-template"));
    const box = /** @type {HTMLElement} */ (template.content.firstElementChild?.cloneNode(true));
    box.id = id; // With an id, a frame removes it and does not make a line of it.
    all("p", box)[0].textContent = `${path}:${line}  ${code.trim()}`;
    boxes.set(id, box);
  }
  return boxes.get(id);
}

function show() {
  const [adrift, footer] = [byId("comments-adrift"), byId("comments-footer")];
  if (!adrift || !footer) return;
  const comments = load();
  for (const [id, box] of boxes) {
    if (comments.some((comment) => comment.id === id)) continue;
    boxes.delete(id);
    box.remove();
  }
  for (const comment of comments) {
    const box = boxOf(comment);
    const field = box.querySelector("textarea");
    if (field.value !== comment.text) field.value = comment.text;
    if (box.isConnected && box.closest("#review .hunk")) continue;
    const line = lineOf(comment);
    field.ariaLabel = `Comment on ${comment.path}, line ${line?.dataset.line ?? comment.line}`;
    if (line) line.after(box);
    else if (box.parentNode !== adrift) adrift.append(box);
    if (field === typingIn && document.activeElement === document.body) field.focus();
  }
  const count = comments.filter((comment) => comment.text.trim()).length;
  adrift.hidden = !adrift.querySelector(".comment");
  footer.hidden = !count;
  all("span", footer)[0].textContent = `${count} comment${count === 1 ? "" : "s"}`;
}

/** @param {HTMLElement} line */
function commentOn(line) {
  if (!line.nextElementSibling?.matches(".comment")) {
    const comment = {
      id: `comment-${crypto.randomUUID()}`,
      path: line.closest(".file")?.getAttribute("data-path") ?? "",
      line: Number(line.dataset.line),
      removed: line.matches("del"),
      code: line.textContent ?? "",
      around: linesAround(line),
      text: "",
    };
    save((comments) => [...comments, comment]);
  }
  line.nextElementSibling?.querySelector("textarea")?.focus();
}

/** @param {Element | null | undefined} line */
function focusLine(line) {
  if (!(line instanceof HTMLElement)) return;
  line.tabIndex = -1;
  line.focus();
}

const deliver = deliverer("send_comments", ({ key, comments }, isTaken) => {
  if (!isTaken) save((later) => [...comments, ...later], key);
});

function send() {
  const comments = load()
    .filter((comment) => comment.text.trim())
    .map((comment) => ({
      ...comment,
      line: Number(lineOf(comment)?.dataset.line ?? comment.line),
    }));
  if (!comments.length) return;
  deliver({ comments, ...editorContext() }, { key: storageKey(), comments });
  save((kept) => kept.filter((comment) => !comment.text.trim()));
}

listen("click", "#review .line", (line, event) => {
  const gutter = Number.parseFloat(getComputedStyle(line).paddingLeft);
  if (event.clientX - line.getBoundingClientRect().left < gutter) commentOn(line);
});
listen("click", "[data-picks-line]", (button) => {
  focusLine(button.closest(".hunk").querySelector("ins, del"));
});
listen("keydown", "#review .line", (line, event) => {
  const step = { ArrowUp: -1, ArrowDown: 1 }[event.key];
  if (event.altKey || !(step || event.key === "Enter")) return;
  event.preventDefault();
  if (!step) return commentOn(line);
  const lines = all("#review [open] .line");
  focusLine(lines[lines.indexOf(line) + step]);
});

listen("input", ".comment", (box) => {
  const text = box.querySelector("textarea").value;
  save((comments) => comments.map((each) => (each.id === box.id ? { ...each, text } : each)));
  // The footer comes with the first letter, and the field grows, so either may cover it.
  box.querySelector("textarea").scrollIntoView({ block: "nearest" });
});
listen("focusin", "*", (element) => {
  const left = typingIn;
  typingIn = element.matches(".comment textarea") ? element : null;
  if (left && left !== element && !left.value) remove(left.closest(".comment")?.id ?? "");
});
listen("keydown", ".comment", (box, event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) send();
  else if (event.key === "Escape") focusLine(box.previousElementSibling);
  else return;
  event.preventDefault();
});
listen("click", "[data-deletes-comment]", (button) => remove(button.closest(".comment").id));
listen("click", "#send-comments", send);
listen("click", "[data-goes-to]", (row) => {
  const file = all("#review .file")[Number(row.dataset.goesTo)];
  file.scrollIntoView();
  all("summary, button", file)[0].focus({ preventScroll: true });
});

// The server refuses to commit what has changed since the user chose to commit it.
listen("click", "[data-opens=commit]", () => {
  const boxes = /** @type {HTMLInputElement[]} */ (all("#commit-files input"));
  /** @type {HTMLInputElement} */ (byId("commit-shown")).value = boxes
    .map((box) => box.name)
    .join(" ");
});

on("drafts-moved", ({ from, to }) => {
  const moved = load(`comments:${from}`);
  localStorage.removeItem(`comments:${from}`);
  save((comments) => [...moved, ...comments], `comments:${to}`);
});
on("frame", show);
addEventListener("storage", show);
// The user may have edited a file in another window.
addEventListener("focus", () => byId("review") && request("refresh_review"));
