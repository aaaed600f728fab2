// What the app asks of the desktop: notifications, the clipboard, downloads and the theme.

import { byId, emit, on } from "./connection.js";
import { listen } from "./controls.js";

const root = document.documentElement;
const TOAST_MS = 4000;
const MS_PER_CHARACTER = 50;

on("toast", ({ text }) => {
  const toast = Object.assign(document.createElement("p"), { textContent: text });
  const toasts = /** @type {HTMLElement} */ (byId("toasts"));
  toasts.replaceChildren(toast);
  // Showing it anew puts it above a dialog.
  for (const shows of [false, true]) toasts.togglePopover(shows);
  setTimeout(() => toast.remove(), TOAST_MS + MS_PER_CHARACTER * text.length);
});
listen("click", "#toasts p", (toast) => toast.remove());

on("notify", ({ title, text, address }) => {
  const isSeen = document.hasFocus() && location.hash.startsWith(`#${address}`);
  if (isSeen || window.Notification?.permission !== "granted") return;
  // With the tag, several windows show one notification between them.
  const notice = new Notification(title, { body: text, tag: `${address}:${text}` });
  notice.onclick = () => {
    focus();
    emit("go", { address });
  };
});

const showPermission = () => {
  root.dataset.notifications = window.Notification?.permission ?? "denied";
};
listen("click", "#ask-to-notify", () => Notification.requestPermission().then(showPermission));
showPermission();

on("copy", ({ text }) => {
  navigator.clipboard.writeText(text).then(
    () => emit("toast", { text: "Copied." }),
    () => emit("toast", { text: "The browser did not allow copying." }),
  );
});

listen("pointerover", ".prose .code:not(:has(button))", (code) => {
  const button = document.createElement("button");
  Object.assign(button, { type: "button", className: "copy-code" });
  button.onclick = () => emit("copy", { text: code.textContent });
  code.append(button);
});

on("download", ({ name, text }) => {
  const href = URL.createObjectURL(new Blob([text], { type: "text/markdown" }));
  Object.assign(document.createElement("a"), { href, download: name }).click();
  URL.revokeObjectURL(href);
});

// Choosing the system's own theme goes back to following the system.
listen("click", "#switch-theme", () => {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const chosen = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = chosen === system ? "" : chosen;
  localStorage.setItem("theme", root.dataset.theme);
});
root.dataset.theme = localStorage.getItem("theme") ?? "";
