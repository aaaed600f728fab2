// What the user has written is either sent or a draft again, and never both or neither.
// A record of it outlasts a reload or a closed tab. See deliveries.py for the other end.

import { on, request } from "./connection.js";

const PREFIX = "delivery:";
/** @typedef {(kept: any, isTaken: boolean) => unknown} Ending */
/** @type {Map<string, Ending>} */
const endings = new Map();

/**
 * Returns a function that sends the request `name`. Once it is known whether the server has taken
 * it, one tab calls `ending` with what was kept. That may be a later tab.
 * @param {string} name
 * @param {Ending} ending
 * @returns {(detail: object, kept: unknown) => Promise<void>}
 */
export function deliverer(name, ending) {
  endings.set(name, ending);
  return async (detail, kept) => {
    const id = crypto.randomUUID();
    const replied = request(name, detail, id);
    localStorage.setItem(PREFIX + id, JSON.stringify([name, kept]));
    const reply = await replied;
    if (!reply.isLost) await end(id, reply.ok);
  };
}

/** @type {(id: string, isTaken: boolean) => Promise<void>} */
const end = (id, isTaken) =>
  navigator.locks.request(PREFIX, async () => {
    const [name, kept] = JSON.parse(localStorage.getItem(PREFIX + id) ?? "[]");
    localStorage.removeItem(PREFIX + id);
    await endings.get(name)?.(kept, isTaken);
  });

on("connected", () => {
  for (const key of Object.keys(localStorage).filter((each) => each.startsWith(PREFIX))) {
    const id = key.slice(PREFIX.length);
    request("was_taken", { delivery_id: id }).then(({ ok, value }) => {
      if (ok) end(id, value);
    });
  }
});
