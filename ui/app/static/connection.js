// The WebSocket: requests go out, and frames come in. See tab.py for the other end.

import { update } from "./morph.js";

/**
 * @typedef {object} Reply
 * @property {boolean} ok
 * @property {any} [value]
 * @property {boolean} [isLost] The connection ended first, so the server may have carried it out.
 */

const RETRY_MS = 500;
const events = new EventTarget();
/** @type {Map<number, (reply: Reply) => void>} */
const waiting = new Map();
let lastId = 0;
/** @type {WebSocket | undefined} */
let socket;

/**
 * Handles one of the server's events. "frame" follows each change to the document.
 * @param {string} name
 * @param {(detail: any) => void} handler
 */
export function on(name, handler) {
  events.addEventListener(name, (event) => handler(/** @type {CustomEvent} */ (event).detail));
}

/**
 * @param {string} name
 * @param {object} [detail]
 */
export function emit(name, detail) {
  events.dispatchEvent(new CustomEvent(name, { detail }));
}

/**
 * The server shows its own failures, so a caller needs `ok` only to know what to keep.
 * @param {string} name
 * @param {object} [detail]
 * @param {string} [delivery] An id by which to ask later whether it was carried out.
 * @returns {Promise<Reply>}
 */
export function request(name, detail = {}, delivery = undefined) {
  if (socket?.readyState !== WebSocket.OPEN) return Promise.resolve({ ok: false });
  socket.send(JSON.stringify({ id: ++lastId, name, detail, delivery }, wellFormed));
  return new Promise((resolve) => waiting.set(lastId, resolve));
}

/** @type {(key: string, value: unknown) => unknown} */
const wellFormed = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);

/** @param {string} id */
export const byId = (id) => document.getElementById(id);

/** Only this tab has it. A link from another page therefore opens a tab that has no access. */
function takeToken() {
  const [, token, address] = location.hash.match(/^#token=([\w-]+)(.*)/) ?? [];
  if (token) {
    sessionStorage.setItem("token", token);
    history.replaceState(null, "", `#${address}`);
  }
  return token;
}

function navigate() {
  if (takeToken()) location.reload();
  else request("go", { address: location.hash.slice(1) });
}

/** @param {"online" | "offline" | "locked"} state */
function show(state) {
  document.documentElement.dataset.connection = state;
  for (const id of ["offline", "locked"]) byId(id)?.toggleAttribute("hidden", id !== state);
}

/** @param {boolean} [wasReachable] Whether the server was there just before this attempt. */
function connect(wasReachable) {
  const token = sessionStorage.getItem("token");
  if (!token) return show("locked");
  let wasOpen = false;
  socket = new WebSocket(`ws://${location.host}/socket`, ["triode", token]);
  socket.binaryType = "arraybuffer";
  socket.onopen = () => {
    wasOpen = true;
    show("online");
    navigate();
    emit("connected");
  };
  socket.onmessage = ({ data }) => {
    const frame = JSON.parse(new TextDecoder().decode(data));
    update(frame.parts, frame.gone);
    emit("frame");
    for (const [name, detail] of frame.events) emit(name, detail);
  };
  socket.onclose = async () => {
    for (const resolve of waiting.values()) resolve({ ok: false, isLost: true });
    waiting.clear();
    // A browser does not say why a socket failed. If the server is there, it refused the token.
    const isReachable = await fetch("/").then(Boolean, () => false);
    show(wasReachable && isReachable && !wasOpen ? "locked" : "offline");
    setTimeout(connect, RETRY_MS, isReachable);
  };
}

on("reply", (reply) => {
  waiting.get(reply.id)?.(reply);
  waiting.delete(reply.id);
});

on("go", ({ address, replaces }) => {
  if (location.hash === `#${address}`) request("reload");
  else if (replaces) location.replace(`#${address}`);
  else location.hash = address;
});

addEventListener("hashchange", navigate);
takeToken();
// By then every script has said which events it handles.
addEventListener("DOMContentLoaded", () => connect());
