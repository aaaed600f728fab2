// Node loads this before each program in the sandbox. It makes `fetch` use the proxy, which Node
// does not do by itself. Nothing more is loaded until the first call.
"use strict";

const original = globalThis.fetch;
let prepared = false;

if (original) {
  globalThis.fetch = function fetch(/** @type {Parameters<typeof original>} */ ...args) {
    if (!prepared) {
      prepared = true;
      if (process.env.https_proxy) useProxy(new URL(process.env.https_proxy));
    }
    return original(...args);
  };
}

function useProxy(proxy) {
  /** @type {{ setGlobalProxyFromEnv?: () => void, request: unknown }} */
  const http = require("node:http");
  new Headers(); // This loads Node's HTTP client, which then sets its dispatcher.
  const keys = [2, 1].map((version) => Symbol.for(`undici.globalDispatcher.${version}`));
  const key = keys.find((each) => globalThis[each]) ?? keys[0];
  const Agent = globalThis[key]?.constructor;
  if (Agent && Agent.name !== "Agent") return; // The program has set its own.
  if (http.setGlobalProxyFromEnv) return http.setGlobalProxyFromEnv();
  if (Agent) globalThis[key] = new Agent({ connect: (to, done) => connect(proxy, to, done) });
}

function connect(proxy, { hostname, port, protocol, servername }, done) {
  const net = require("node:net");
  const host = hostname.replace(/^\[|\]$/g, "");
  const secure = protocol === "https:";
  port = Number(port) || (secure ? 443 : 80);

  const ready = (socket) => {
    if (!secure) return done(null, socket);
    servername ||= net.isIP(host) ? undefined : host;
    once(require("node:tls").connect({ socket, host, servername }), "secureConnect", done);
  };
  if ((process.env.no_proxy ?? "").split(",").includes(host)) {
    return once(net.connect(port, host), "connect", (error, socket) =>
      error ? done(error) : ready(socket),
    );
  }
  const login = Buffer.from(`${proxy.username}:${proxy.password}`).toString("base64");
  require("node:http")
    .request({
      host: proxy.hostname,
      port: proxy.port,
      method: "CONNECT",
      path: `${net.isIPv6(host) ? `[${host}]` : host}:${port}`,
      headers: { "proxy-authorization": `Basic ${login}` },
      agent: false,
    })
    .once("error", done)
    .once("connect", ({ statusCode, headers }, socket) => {
      if (statusCode === 200) return ready(socket);
      socket.destroy();
      done(new Error(headers["x-proxy-error"]?.toString() ?? `The proxy answered ${statusCode}.`));
    })
    .end();
}

function once(socket, event, done) {
  socket.once("error", done).once(event, () => done(null, socket.off("error", done)));
}
