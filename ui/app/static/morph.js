// Makes the document match the server's HTML, while keeping focus, selection and scrolling.

/** Each part's element, by id. It stays the same element wherever its placeholder moves. */
const parts = new Map([
  ["part-root", /** @type {Element} */ (document.getElementById("part-root"))],
]);
/** Whether the server last wanted each element open, so that the user's own choice can stand. */
const wantedOpen = new WeakMap();

/**
 * @param {Record<string, string>} changed The HTML of each part that has changed, by name.
 * @param {string[]} gone
 */
export function update(changed, gone) {
  for (const name of gone) parts.delete(`part-${name}`);
  for (const [name, html] of Object.entries(changed)) {
    const template = document.createElement("template");
    template.innerHTML = html;
    morphChildren(part(`part-${name}`), template.content);
  }
}

/** @param {string} id */
function part(id) {
  const element = parts.get(id) ?? Object.assign(document.createElement("x-part"), { id });
  parts.set(id, element);
  return element;
}

/** @param {Node} node */
const idOf = (node) => (node instanceof Element ? node.id : "");

/**
 * Children with an id are matched by it, and the others by their order.
 * @param {Element} target
 * @param {ParentNode} source
 */
function morphChildren(target, source) {
  const wanted = new Set([...source.children].map(idOf));
  for (const old of [...target.children]) if (old.id && !wanted.has(old.id)) old.remove();
  const known = new Map([...target.children].map((old) => [old.id, old]));
  let next = target.firstChild;
  const dropNext = () => {
    const dropped = next;
    next = dropped?.nextSibling ?? null;
    dropped?.remove();
  };
  for (const fresh of [...source.childNodes]) {
    const id = idOf(fresh);
    const isPart = fresh.nodeName === "X-PART";
    const found = isPart ? part(id) : id ? known.get(id) : next && !idOf(next) ? next : null;
    const old = found?.nodeName === fresh.nodeName ? found : null;
    // Moving an element would take its focus, so what stands before it goes instead.
    if (id && old?.parentNode === target) while (next && !idOf(next)) dropNext();
    if (old && old === next) next = old.nextSibling;
    else target.insertBefore(old ?? withParts(fresh), next);
    if (old && !isPart) morph(old, fresh);
  }
  while (next) dropNext();
}

/** @param {ChildNode} fresh */
function withParts(fresh) {
  if (fresh instanceof Element) {
    for (const slot of fresh.querySelectorAll("x-part")) slot.replaceWith(part(slot.id));
    for (const each of [fresh, ...fresh.querySelectorAll("[open]")])
      wantedOpen.set(each, each.hasAttribute("open"));
  }
  return fresh;
}

/**
 * @param {ChildNode} old
 * @param {ChildNode} fresh
 */
function morph(old, fresh) {
  if (old.isEqualNode(fresh)) return;
  if (!(old instanceof Element && fresh instanceof Element)) {
    old.nodeValue = fresh.nodeValue;
    return;
  }
  const opens = fresh.hasAttribute("open");
  if (opens !== (wantedOpen.get(old) ?? false)) old.toggleAttribute("open", opens);
  wantedOpen.set(old, opens);
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  if (!old.hasAttribute("data-keep")) morphChildren(old, fresh);
}
