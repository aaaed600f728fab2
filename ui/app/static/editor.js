// The app in an editor's panel. See ui/vscode for the other end.

import { byId, emit, on } from "./connection.js";
import { listen } from "./controls.js";

const root = document.documentElement;
// The policy's `frame-ancestors` has allowed the parent, and this says which origin it must have.
const editor = parent === window ? null : new URLSearchParams(location.search).get("editor");
/** @type {any} */
let file = null; // An `OpenFile` of editor.py.
let isShared = localStorage.getItem("shares-file") !== "no";
let wantsFocus = false;

/** What goes with a message. Outside an editor that is nothing, which keeps the last context. */
export const editorContext = () => (editor ? { open_files: file && isShared ? [file] : [] } : {});

/** @param {object} message */
const tell = (message) => editor && parent.postMessage(message, editor);

function showFile() {
  const button = byId("open-file");
  if (!button) return;
  if (wantsFocus) byId("draft")?.focus();
  wantsFocus = false;
  button.textContent = file ? summary() : "";
  button.classList.toggle("left-out", !isShared);
  button.title = isShared
    ? "Sent with your message. Click to leave it out"
    : "Click to send it too";
}

function summary() {
  const { path, selected, first, last, problem_count: count } = file;
  const lines = selected ? `:${first}${last > first ? `–${last}` : ""}` : "";
  const problems = count ? ` · ${count} problem${count > 1 ? "s" : ""}` : "";
  return `${path.split(/[/\\]/).at(-1)}${lines}${problems}`;
}

/** @param {HTMLElement} element */
function openFile(element) {
  const host = byId("open-file")?.dataset.host;
  if (host) return emit("toast", { text: `That file is on ${host}.` });
  const folder = byId("review")?.contains(element) ? byId("review") : byId("open-file");
  const path = element.closest("[data-path]")?.getAttribute("data-path");
  tell({ name: "file", folder: folder?.dataset.folder ?? "", path });
}

/**
 * Keys that are pressed in a frame do not reach the editor, so its main ones are passed on.
 * @param {KeyboardEvent} event
 */
function openedBy({ key, code, ctrlKey, metaKey, shiftKey, altKey }) {
  if (key === "F1") return "commands";
  if (altKey || !(ctrlKey || metaKey)) return null;
  if (key.toLowerCase() === "p") return shiftKey ? "commands" : "files";
  return code === "Digit1" ? "editor" : null;
}

if (editor) {
  root.classList.add("in-editor");
  addEventListener("message", ({ data, origin, source }) => {
    if (origin !== editor || source !== parent) return;
    if (data.name === "toast") emit("toast", data);
    else if (data.name === "focus") wantsFocus = true;
    else if (data.name === "state") [file, root.dataset.theme] = [data.file, data.theme];
    showFile();
  });
  on("frame", showFile);
  on("open_diff", (change) => tell({ name: "diff", ...change }));
  listen("formdata", "[data-with-editor]", (_, { formData }) => {
    formData.set("open_files", JSON.stringify(editorContext().open_files));
  });
  listen("click", "#open-file", () => {
    isShared = !isShared;
    localStorage.setItem("shares-file", isShared ? "yes" : "no");
    showFile();
  });
  listen("click", "span[data-path], .file > summary > .subject", (element, event) => {
    event.preventDefault();
    openFile(element);
  });
  // A panel may open no window of its own.
  listen("click", "a[target=_blank]", (link, event) => {
    event.preventDefault();
    tell({ name: "link", address: link.href });
  });
  // The panel comes back to this page after a restart or a reload of the window.
  addEventListener("hashchange", () => {
    if (location.hash.startsWith("#/")) tell({ name: "place", place: location.hash.slice(1) });
  });
  addEventListener("keydown", (event) => {
    const opens = openedBy(event);
    if (!opens) return;
    event.preventDefault();
    tell({ name: "key", opens });
  });
  // On macOS these keys are the menu's, which does not reach into a frame of a panel.
  listen("keydown", "*", (_, event) => {
    const undo = event.shiftKey ? "redo" : "undo";
    const command = { a: "selectAll", c: "copy", v: "paste", x: "cut", z: undo }[event.key];
    if (event.metaKey && command && document.execCommand(command)) event.preventDefault();
  });
  tell({ name: "ready" });
}
