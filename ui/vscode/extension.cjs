// Runs `triode app` and shows it in a side panel. All else is the app's work.
//
// The editor <-> panel.js, in the panel's own page <-> the app's editor.js, in a frame of that page.
// The address holds the token, so it goes from the command's output to the frame only in messages.

const { spawn } = require("node:child_process");
const { once } = require("node:events");
const { homedir } = require("node:os");
const path = require("node:path");
const { createInterface } = require("node:readline");
const vscode = require("vscode");

const { commands, env, languages, Uri, window, workspace } = vscode;
const MOST_SELECTED = 50_000; // In characters.
const MOST_PROBLEMS = 50;
// The app may ask for these alone, since a command of its choice could do anything.
const KEYS = new Map([
  ["commands", "workbench.action.showCommands"],
  ["files", "workbench.action.quickOpen"],
  ["editor", "workbench.action.focusActiveEditorGroup"],
]);
const SNAPSHOTS = "triode-snapshot"; // The scheme of a text that no file holds.

/** @type {vscode.Webview | undefined} */
let panel;
/** @type {import("node:child_process").ChildProcess | undefined} */
let app;
/** @type {Map<string, string>} */
const snapshots = new Map();
let snapshotCount = 0;
let wantsFocus = false;

/** @param {vscode.ExtensionContext} extension */
exports.activate = ({ extensionUri, subscriptions }) => {
  /** @param {vscode.WebviewView} view */
  const resolveWebviewView = (view) => {
    panel = view.webview;
    panel.options = { enableScripts: true, localResourceRoots: [extensionUri] };
    panel.onDidReceiveMessage(receive);
    view.onDidDispose(() => {
      panel = undefined;
      stop();
    });
    const script = panel.asWebviewUri(Uri.joinPath(extensionUri, "panel.js"));
    const policy = `default-src 'none'; script-src ${panel.cspSource}; frame-src http://127.0.0.1:*`;
    panel.html = `<!doctype html>
      <meta http-equiv="Content-Security-Policy" content="${policy}">
      <script type="module" src="${script}"></script>
      <p role="status">Starting triode…</p>`;
  };
  subscriptions.push(
    window.registerWebviewViewProvider(
      "triode.app",
      { resolveWebviewView },
      { webviewOptions: { retainContextWhenHidden: true } },
    ),
    workspace.registerTextDocumentContentProvider(SNAPSHOTS, {
      provideTextDocumentContent: (uri) => snapshots.get(uri.query),
    }),
    workspace.onDidCloseTextDocument(({ uri }) => {
      if (uri.scheme === SNAPSHOTS) snapshots.delete(uri.query);
    }),
    commands.registerCommand("triode.ask", async () => {
      wantsFocus = true; // The app may have yet to start.
      await commands.executeCommand("triode.app.focus");
      panel?.postMessage({ name: "focus" });
    }),
    commands.registerCommand("triode.restart", () => panel?.postMessage({ name: "restart" })),
    window.onDidChangeActiveTextEditor(describe),
    window.onDidChangeTextEditorSelection(describe),
    window.onDidChangeActiveColorTheme(describe),
    workspace.onDidChangeTextDocument(describe),
    workspace.onDidSaveTextDocument(describe),
    languages.onDidChangeDiagnostics(describe),
  );
};

exports.deactivate = stop;

/** Turns go on in the daemon. */
async function stop() {
  const ending = app;
  app = undefined;
  if (ending?.kill()) await once(ending, "exit");
}

/** @param {string[]} ancestors The origins of all the pages around the app's frame. */
async function start(ancestors) {
  await stop();
  const settings = workspace.getConfiguration("triode");
  const program = settings.get("path", "triode");
  const framing = ancestors.flatMap((origin) => ["--frame-ancestor", origin]);
  const child = spawn(program, ["app", "--no-open", ...framing, ...settings.get("arguments", [])], {
    cwd: workspace.workspaceFolders?.[0]?.uri.fsPath ?? homedir(),
    stdio: ["ignore", "pipe", "pipe"],
  });
  app = child;
  let errors = "";
  child.stderr.setEncoding("utf8").on("data", (text) => {
    errors = (errors + text).slice(-2000);
  });
  child.on("error", (/** @type {NodeJS.ErrnoException} */ { code, message }) => {
    const cause = code === "ENOENT" ? `VS Code cannot find the command ${program}` : message;
    errors = `${cause}. Install triode, or give its full path in the setting triode.path.`;
  });
  child.on("close", () => {
    if (app === child) fail(child.pid ? `triode has stopped. ${errors}` : errors);
  });
  const [address] = await once(createInterface(child.stdout), "line");
  const { origin, host } = new URL(address);
  // In a remote window this forwards the port. On another port, another program would get the token.
  const isForwarded = env.remoteName && env.uiKind === vscode.UIKind.Desktop;
  const forwarded = isForwarded && (await env.asExternalUri(Uri.parse(origin))).authority;
  if (forwarded && forwarded.replace("localhost", "127.0.0.1") !== host)
    fail(`${host} is taken on this machine. Choose a free --port in the setting triode.arguments.`);
  else if (app === child) panel?.postMessage({ name: "show", address });
}

/** @param {string} text */
const fail = (text) => panel?.postMessage({ name: "fail", text });

/** @param {any} message */
async function receive(message) {
  try {
    if (message.name === "start") await start(message.ancestors);
    else if (message.name === "ready") greet();
    else if (message.name === "file") await openFile(message.folder, message.path);
    else if (message.name === "diff") await openDiff(message);
    else if (message.name === "key") await commands.executeCommand(KEYS.get(message.opens) ?? "");
    else if (message.name === "link" && /^(https?|mailto):/i.test(message.address))
      await env.openExternal(Uri.parse(message.address));
  } catch (error) {
    // A notification would turn `[text](command:…)` in a path into a link that runs the command.
    panel?.postMessage({ name: "toast", text: /** @type {Error} */ (error).message });
  }
}

function greet() {
  describe();
  if (wantsFocus) panel?.postMessage({ name: "focus" });
  wantsFocus = false;
}

/** Tells the app what the editor shows. It goes to the model only with the user's next message. */
function describe() {
  const { Light, HighContrastLight } = vscode.ColorThemeKind;
  const theme = [Light, HighContrastLight].includes(window.activeColorTheme.kind)
    ? "light"
    : "dark";
  const editor = window.activeTextEditor;
  const isFile = editor && ["file", "untitled"].includes(editor.document.uri.scheme);
  panel?.postMessage({ name: "state", theme, file: isFile ? openFileOf(editor) : null });
}

/**
 * See `OpenFile` in the app's editor.py.
 * @param {vscode.TextEditor} editor
 */
function openFileOf({ document, selection }) {
  const { start, end, isEmpty } = selection;
  const selected = document.getText(selection);
  // A selection of whole lines ends at the start of the next one.
  const last = end.line - Number(!isEmpty && end.character === 0);
  const problems = languages
    .getDiagnostics(document.uri)
    .filter(({ severity }) => severity <= vscode.DiagnosticSeverity.Warning)
    .filter(({ range }) => isEmpty || (range.start.line <= last && range.end.line >= start.line))
    .sort((one, other) => one.severity - other.severity);
  return {
    path: document.fileName,
    is_saved: !document.isDirty,
    first: start.line + 1,
    last: last + 1,
    selected: selected.slice(0, MOST_SELECTED),
    is_cut: selected.length > MOST_SELECTED,
    problem_count: problems.length,
    problems: problems.slice(0, MOST_PROBLEMS).map(({ range, severity, source, message }) => ({
      line: range.start.line + 1,
      severity: severity ? "warning" : "error",
      message: `${message.slice(0, 1000)}${source ? ` (${source})` : ""}`,
    })),
  };
}

/**
 * @param {string} folder
 * @param {string} target A path, perhaps with a place such as `:12:3` or `#L12-L20`.
 */
async function openFile(folder, target) {
  const [, name, line] = target.match(/^(.*?)(?:(?::|#L)(\d+)(?:[-:LC]+\d+)*)?$/s) ?? [];
  const file = name.startsWith("file:") ? Uri.parse(name).fsPath : name;
  const uri = Uri.file(path.resolve(folder, file.replace(/^~(?=\/)/, homedir())));
  const found = await workspace.fs.stat(uri).then(undefined, () => {
    throw new Error(`There is no file ${uri.fsPath}.`);
  });
  const row = Math.max(0, Number(line) - 1);
  const selection = line ? new vscode.Range(row, 0, row, 0) : undefined;
  if (found.type & vscode.FileType.Directory)
    await commands.executeCommand("revealInExplorer", uri);
  else await commands.executeCommand("vscode.open", uri, { selection });
}

/** @param {{path: string, before: string, is_deleted: boolean}} change */
async function openDiff({ path: name, before, is_deleted }) {
  const file = Uri.file(name);
  const snapshot = (/** @type {string} */ text) => {
    snapshots.set(String(++snapshotCount), text);
    return file.with({ scheme: SNAPSHOTS, query: String(snapshotCount) });
  };
  const title = `${path.basename(name)} (changes)`;
  const after = is_deleted ? snapshot("") : file;
  await commands.executeCommand("vscode.diff", snapshot(before), after, title);
}
