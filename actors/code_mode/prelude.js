// Defines the globals of a script, and gives engine.py the function that drives it.
// The messages that it sends are the structs of pipeline/code_mode.py.
(() => {
  const write = globalThis.send;
  delete globalThis.send;
  const { parse, stringify } = JSON;
  const send = (...parts) =>
    write(stringify(parts.map((part) => (typeof part === "string" ? part.toWellFormed() : part))));

  // JSON would escape each quote and line break of an output, which costs tokens and makes a file
  // hard to quote in a patch. So the result of a command is printed as a direct call gives it.
  const ofCommands = new WeakSet();
  function asCommand(value) {
    const isSettled = value?.status === "fulfilled" && Object.keys(value).length === 2;
    const result = isSettled ? value.value : value;
    if (!ofCommands.has(result) || Object.keys(result).length !== 3) return null;
    const { output, exit_code, session_id } = result;
    if (typeof output !== "string") return null;
    if (session_id && output.endsWith(` ${session_id}]`)) return output;
    const status = session_id ? `[session ID ${session_id}]` : `[exit code ${exit_code}]`;
    return output + (output === "" || output.endsWith("\n") ? "" : "\n") + status;
  }

  function shown(value) {
    if (typeof value !== "object" || value instanceof Error) return String(value);
    const commands = Array.from(Array.isArray(value) ? value : [value], asCommand);
    return commands.length && commands.every(Boolean) ? commands.join("\n") : stringify(value);
  }

  const waiting = new Map(); // The calls that have no result yet, by number.
  const failures = [];
  const timers = new Map();
  let stored;
  let count = 0;

  // `await` calls `then` only on a subclass, and this shows whether a failure was looked at.
  /** @extends {Promise<any>} */
  class Result extends Promise {
    static [Symbol.species] = Promise;
    // biome-ignore lint/suspicious/noThenProperty: It is a promise.
    then(...handlers) {
      this.awaited = true;
      return super.then(...handlers);
    }
  }

  function call(name, argument) {
    const freeform = typeof argument === "string";
    send("call", ++count, name, freeform ? argument : (stringify(argument ?? {}) ?? ""), freeform);
    const pending = { name };
    pending.result = new Result((resolve, reject) => Object.assign(pending, { resolve, reject }));
    waiting.set(count, pending);
    return pending.result;
  }

  function settle(number, succeeded, value) {
    const pending = waiting.get(number);
    waiting.delete(number);
    const isCommand = pending.name === "exec_command" || pending.name === "write_stdin";
    if (isCommand && value instanceof Object) ofCommands.add(value);
    if (succeeded) return pending.resolve(value);
    failures.push({ ...pending, value });
    pending.reject(value);
  }

  /** @param {string | null} error */
  function end(error = null) {
    for (const { name, result, value } of failures)
      if (!result.awaited) send("text", `[${name} was not awaited, and failed: ${value}]`);
    send("end", error);
  }

  function fail(error) {
    // The frames of this file look like the script's, and are told apart by their names.
    const frames = [...String(error?.stack).matchAll(/at (?:(\S+) \()?<input>:(\d+)/g)];
    const isOurs = (name) => name in globalThis || name === "call" || name === "shown";
    const line = frames.find(([, name = ""]) => !isOurs(name))?.[2];
    end(
      (error === null ? "null, or out of memory" : shown(error)) + (line ? ` (line ${line})` : ""),
    );
  }

  function image(value) {
    const block = value?.data && `data:${value.mimeType};base64,${value.data}`;
    const url = typeof value === "string" ? value : (value?.image_url ?? block);
    if (!url?.startsWith?.("data:")) throw new TypeError("image() takes a data: URL or an image");
    send("image", url);
  }

  async function* as_settled(promises) {
    const left = new Map(
      [...promises].map((promise, index) => [
        index,
        Promise.allSettled([promise]).then(([outcome]) => ({ index, ...outcome })),
      ]),
    );
    while (left.size) {
      const next = await Promise.race(left.values());
      left.delete(next.index);
      yield next;
    }
  }

  const text = (value) => void send("text", shown(value) ?? "undefined");
  const audio = () => text("[Audio is left out.]");
  const log = (...values) => text(values.map(shown).join(" "));
  const isTool = (name) => typeof name === "string" && name !== "then" && name !== "toJSON";
  Object.assign(globalThis, {
    tools: new Proxy(
      {},
      {
        get: (_, name) => (isTool(name) ? (argument) => call(name, argument) : undefined),
        has: (_, name) => globalThis.ALL_TOOLS.some((tool) => tool.name === name),
        ownKeys: () => [...new Set(globalThis.ALL_TOOLS.map((tool) => tool.name))],
        getOwnPropertyDescriptor: () => ({ enumerable: true, configurable: true }),
      },
    ),
    text,
    image,
    generatedImage: image,
    audio,
    content(blocks) {
      for (const block of blocks.content ?? blocks) {
        const add = { image, audio }[block.type] ?? text;
        add(block.type === "text" ? block.text : block);
      }
    },
    console: { log, info: log, warn: log, error: log },
    store(key, value) {
      key = String(key);
      stored.set(key, stringify(value));
      send("store", key, stored.get(key) ?? null);
    },
    load(key) {
      const json = stored.get(String(key));
      return json && parse(json);
    },
    notify: (value) => void send("notify", shown(value) ?? "undefined"),
    yield_control: () => void send("yield"),
    exit() {
      end();
      throw undefined;
    },
    setTimeout(run, delay, ...values) {
      timers.set(++count, { at: Date.now() + (+delay || 0), run: () => run(...values) });
      return count;
    },
    clearTimeout: (number) => void timers.delete(number),
    as_settled,
    async stream_settled(promises, each) {
      for await (const outcome of as_settled(promises)) await each(outcome);
    },
  });

  function run(source, store, catalog) {
    stored = new Map(store);
    globalThis.ALL_TOOLS = catalog;
    // The script begins on the first line, so that errors give its own line numbers.
    // biome-ignore lint: An indirect eval runs the script without access to this file's names.
    (0, eval)(`(async () => {"use strict"; ${source}\n})`)().then(() => end(), fail);
  }

  const nextTimer = () =>
    timers.size ? [...timers].reduce((a, b) => (a[1].at <= b[1].at ? a : b)) : [];

  // Takes a message, or "" when a wait has passed. Given null, it says how long to wait.
  return (line) => {
    try {
      if (line) {
        const [kind, ...parts] = parse(line);
        return void (kind === "run" ? run : settle)(...parts);
      }
      const [number, timer] = nextTimer();
      const delay = Math.min(Math.max((timer?.at ?? Infinity) - Date.now(), 0), 1e6);
      if (line === "" && delay === 0) {
        timers.delete(number);
        timer.run();
      } else if (line === null && !timer && !waiting.size) {
        end("It awaits a promise that nothing can settle.");
      }
      return delay;
    } catch (error) {
      fail(error);
    }
  };
})();
