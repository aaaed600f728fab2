// Gives the server's elements their behaviour, by their data attributes. See tab.py.

import { byId, on, request } from "./connection.js";

const root = document.documentElement;

/**
 * Handles an event on any element that matches, now or later.
 * @template {keyof DocumentEventMap} Name
 * @param {Name} name
 * @param {string} selector
 * @param {(element: any, event: DocumentEventMap[Name]) => void} handler
 */
export function listen(name, selector, handler) {
  const listener = (/** @type {DocumentEventMap[Name]} */ event) => {
    const element = event.target instanceof Element && event.target.closest(selector);
    if (element) handler(element, event);
  };
  document.addEventListener(name, listener, ["cancel", "scroll"].includes(name));
}

/** @type {(key: string, ...values: unknown[]) => ReturnType<typeof request>} */
const act = (key, ...values) => request("act", { key, arguments: values });

/** @type {(selector: string, within?: ParentNode) => HTMLElement[]} */
export const all = (selector, within = document) =>
  /** @type {HTMLElement[]} */ ([...within.querySelectorAll(selector)]);

// The second click of a double click may land on what took the first one's place: the next
// question, the next hunk's Revert, or the yes of a dialog.
listen("click", ":is(.card, dialog) button", (_, event) => {
  if (event.detail > 1) event.preventDefault();
});
listen("click", "[data-click]", (button, event) => {
  if (event.detail < 2) act(button.dataset.click);
  if (button.closest("summary")) event.preventDefault();
});
listen("click", "[data-request]", (button) => request(button.dataset.request));
listen("input", "[data-input]", (field) => act(field.dataset.input, field.value));

listen("submit", "[data-submit]", async (form, event) => {
  event.preventDefault();
  if (form.ariaBusy) return;
  const drafts = all("[data-draft]", form).map((field) => `field:${field.dataset.draft}`);
  const fields = Object.fromEntries(new FormData(form, event.submitter));
  form.ariaBusy = "true";
  const reply = await act(form.dataset.submit, fields);
  form.ariaBusy = null;
  if (!reply.value) return;
  for (const key of drafts) localStorage.removeItem(key);
  form.reset();
  form.closest("dialog:not([data-modal])")?.close();
});

// A field with `data-draft` keeps its text until its form is sent. A box stays unchecked so long.
listen("input", "[data-draft]", (field) => {
  const kept = field.type !== "checkbox" ? field.value : field.checked ? "" : "unchecked";
  localStorage.setItem(`field:${field.dataset.draft}`, kept);
});

// Typing "something else" takes the place of a chosen option.
listen("input", ".card fieldset > input", (field) => {
  for (const option of /** @type {HTMLInputElement[]} */ (all(":checked", field.parentNode))) {
    option.checked = false;
    localStorage.removeItem(`field:${option.dataset.draft}`);
  }
});

listen("click", "[data-opens]", (button) => {
  /** @type {HTMLDialogElement} */ (byId(button.dataset.opens)).showModal();
});
listen("click", "[data-closes]", (button) => button.closest("dialog").close());
listen("click", ".menu :is(a, button)", (item) => item.closest(".menu").hidePopover());
listen("cancel", "dialog[data-modal]", (dialog, event) => {
  event.preventDefault();
  dialog.querySelector("[data-cancel] button").click();
});

listen("click", "[data-drawer]", () => root.classList.toggle("drawer-open"));
listen("click", "#sidebar a", () => root.classList.remove("drawer-open"));

// A tab that the browser opens for a link would lack the token, and one that we open has it.
for (const name of /** @type {const} */ (["click", "auxclick"])) {
  listen(name, "a[href^='#']", (link, event) => {
    if (!(event.button === 1 || event.ctrlKey || event.metaKey || event.shiftKey)) return;
    event.preventDefault();
    open(link.href);
  });
}

on("frame", () => {
  document.title = byId("window")?.dataset.title ?? "triode";
  /** @type {HTMLDialogElement} */ for (const dialog of document.querySelectorAll("dialog"))
    if ("modal" in dialog.dataset && !dialog.open) dialog.showModal();
  for (const field of /** @type {HTMLInputElement[]} */ (all("[data-draft]"))) {
    const saved = localStorage.getItem(`field:${field.dataset.draft}`) ?? "";
    if (field.type === "checkbox") field.checked = !saved;
    else if (field.type === "radio") field.checked = field.value === saved;
    else if (field.value !== saved) field.value = saved;
  }
  showTimes();
});

// The keyboard starts at a new page's heading, past the sidebar. A thread's composer comes first.
let page = "";
on("frame", () => {
  const before = page;
  page = byId("window")?.dataset.page ?? "";
  if (page !== before && page && !byId("draft")) all("#heading h1")[0]?.focus();
});

function showTimes() {
  for (const time of all("time[data-since]")) {
    const seconds = Math.max(0, Math.floor(Date.now() / 1000 - Number(time.dataset.since)));
    time.textContent = `${seconds >= 60 ? `${Math.floor(seconds / 60)}m ` : ""}${seconds % 60}s`;
  }
}
setInterval(showTimes, 1000);
