// The panel's own page. It holds the app in a frame, and passes messages between it and the editor.

/** @type {{postMessage(message: object): void, getState(): any, setState(state: object): void}} */
const editor = /** @type {any} */ (window).acquireVsCodeApi();
const status = /** @type {HTMLElement} */ (document.querySelector("p"));
const frame = Object.assign(document.createElement("iframe"), {
  title: "triode",
  allow: "clipboard-write; microphone",
});
frame.style.cssText = "position: fixed; inset: 0; width: 100%; height: 100%; border: 0";
let appOrigin = "";

function start() {
  // A content security policy must name every page around a frame, not only its parent.
  const ancestors = new Set([origin, ...(location.ancestorOrigins ?? [])]);
  editor.postMessage({ name: "start", ancestors: [...ancestors] });
}

/** @param {string} text */
function showStatus(text) {
  const button = Object.assign(document.createElement("button"), { textContent: "Restart" });
  button.onclick = start;
  button.style.cssText = `margin-top: 1em; padding: .4em 1em; border: 0; border-radius: 2px;
    font: inherit; color: var(--vscode-button-foreground); background: var(--vscode-button-background)`;
  status.replaceChildren(text, document.createElement("br"), button);
  document.body.replaceChildren(status);
}

/** @param {string} address */
function showApp(address) {
  const url = new URL(address);
  url.searchParams.set("editor", origin);
  url.hash += editor.getState()?.place ?? ""; // After the token, the app takes the page to show.
  appOrigin = url.origin;
  frame.remove(); // Otherwise an address that differs only in its token would load nothing.
  frame.src = url.href;
  document.body.replaceChildren(frame);
}

addEventListener("message", ({ data, origin: sender, source }) => {
  if (source && source === frame.contentWindow) {
    if (sender !== appOrigin || data.name === "start") return;
    if (data.name === "place") editor.setState({ place: data.place });
    else editor.postMessage(data);
  } else if (sender === origin) {
    if (data.name === "restart") start();
    else if (data.name === "show") showApp(data.address);
    else if (data.name === "fail") showStatus(data.text);
    else frame.contentWindow?.postMessage(data, appOrigin);
  }
});
addEventListener("focus", () => frame.focus());

start();
