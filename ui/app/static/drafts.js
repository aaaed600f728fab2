// Keeps each thread's draft in the browser, so that it needs no connection.
// Text is saved at once. Images are too large for localStorage, and go to IndexedDB.

/** @typedef {{text: string, images: string[]}} Draft */

/** @type {Promise<IDBDatabase>} */
const database = new Promise((resolve, reject) => {
  const opening = indexedDB.open("drafts");
  opening.onupgradeneeded = () => opening.result.createObjectStore("images");
  opening.onsuccess = () => resolve(opening.result);
  opening.onerror = reject;
});

const imageStore = async () =>
  (await database).transaction("images", "readwrite").objectStore("images");

/** @param {string} key */
export const loadText = (key) => localStorage.getItem(`draft:${key}`) ?? "";

/**
 * @param {string} key
 * @param {string} text
 */
export function saveText(key, text) {
  if (text) localStorage.setItem(`draft:${key}`, text);
  else localStorage.removeItem(`draft:${key}`);
}

/**
 * @param {string} key
 * @returns {Promise<string[]>}
 */
export async function loadImages(key) {
  const reading = (await imageStore()).get(key);
  return new Promise((resolve) => {
    reading.onsuccess = () => resolve(reading.result ?? []);
  });
}

/**
 * @param {string} key
 * @param {string[]} images
 */
export async function saveImages(key, images) {
  const store = await imageStore();
  if (images.length) store.put(images, key);
  else store.delete(key);
  store.transaction.commit(); // Otherwise a reload could still abort it.
}

/** @type {(...texts: string[]) => string} */
export const joined = (...texts) => texts.filter(Boolean).join("\n\n");

/**
 * Puts a message back in front of a saved draft.
 * @param {string} key
 * @param {Draft} draft
 */
export async function prepend(key, { text, images }) {
  saveText(key, joined(text, loadText(key)));
  if (images.length) await saveImages(key, [...images, ...(await loadImages(key))]);
}

/**
 * Keeps a copy of a message until `send` says that the server has it, and else puts it back.
 * @param {string} key
 * @param {Draft} draft
 * @param {() => Promise<boolean>} send
 */
export async function sending(key, draft, send) {
  const copy = `sending:${crypto.randomUUID()}:${key}`;
  const inFlight = () => JSON.parse(sessionStorage.getItem("sending") ?? "[]");
  sessionStorage.setItem("sending", JSON.stringify([...inFlight(), [key, copy]]));
  const [isSent] = await Promise.all([send(), prepend(copy, draft)]);
  const others = inFlight().filter((/** @type {string[]} */ each) => each[1] !== copy);
  sessionStorage.setItem("sending", JSON.stringify(others));
  await move(copy, isSent ? null : key);
  return isSent;
}

/**
 * @param {string} from
 * @param {string | null} to With null, it is deleted.
 */
export async function move(from, to) {
  const text = loadText(from);
  saveText(from, "");
  if (to) prepend(to, { text, images: [] });
  const images = await loadImages(from);
  await saveImages(from, []);
  if (to) await prepend(to, { text: "", images });
}

// What was on its way when this tab was reloaded.
for (const [key, copy] of JSON.parse(sessionStorage.getItem("sending") ?? "[]")) move(copy, key);
sessionStorage.removeItem("sending");
