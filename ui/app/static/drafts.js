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

/** Gets the key of each draft whose images another tab has changed. */
export const imageChanges = new BroadcastChannel("draft-images");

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
  store.transaction.oncomplete = () => imageChanges.postMessage(key);
  store.transaction.commit(); // Otherwise a reload could still abort it.
}

/**
 * A space keeps the second text from becoming part of a command.
 * @type {(first: string, second: string) => string}
 */
const joined = (first, second) =>
  first && second ? `${first.replace(/^(?=[!/])/, " ")}\n\n${second}` : first || second;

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
