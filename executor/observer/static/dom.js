// Builds elements, and brings a page up to date in place. Strings only ever become text, never markup.

/** Builds an element, as in h("a.button", {href}, ...children). Handlers and a `spec` become properties, and the rest attributes. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  const { class: more, ...options } = rest[0]?.constructor === Object ? rest.shift() : {};
  if (more) classes.push(more);
  if (classes.length) element.className = classes.join(" ");
  element.given = {};
  for (const [name, value] of Object.entries(options)) {
    if (name === "style") element.style.cssText = value;
    else if (name === "spec" || name.startsWith("on")) element.given[name] = value;
    else if (value != null && value !== false) element.setAttribute(name, value === true ? "" : value);
  }
  Object.assign(element, element.given);
  element.append(...present(rest));
  return element;
}

const present = (nodes) => nodes.flat(Infinity).filter((node) => node != null && node !== false && node !== "");
const keyOf = (node) => `${node.nodeName} ${node.getAttribute?.("key") ?? ""}`;

function update(old, fresh) {
  if (old.nodeType === Node.TEXT_NODE) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) {
    if (old.getAttribute(name) === value) continue;
    if (name === "style") old.style.cssText = value;
    else old.setAttribute(name, value);
  }
  for (const name in old.given) if (!(name in fresh.given)) old[name] = null;
  Object.assign(old, (old.given = fresh.given));
  const value = fresh.value;
  // The gx-* elements look after their own children.
  if (!old.localName.startsWith("gx-")) setChildren(old, [...fresh.childNodes]);
  if (old.matches("input, select") && old !== document.activeElement) old.value = value;
}

const FOCUSABLE = "a[href], button, input, select, [tabindex='0']";
const canTakeFocus = (element) => element.isConnected && element.checkVisibility();

/** Makes a change without losing the keyboard's place. If the focused element goes, the first one near it gets the focus. */
export function keepingFocus(change) {
  const focused = document.activeElement, ancestors = [];
  for (let node = focused?.parentElement; node; node = node.parentElement) ancestors.push(node);
  change();
  if (!focused || focused === document.body || (focused === document.activeElement && canTakeFocus(focused))) return;
  const near = (node) => (node.isConnected ? [...(node.matches(FOCUSABLE) ? [node] : []), ...node.querySelectorAll(FOCUSABLE)] : []);
  const heir = canTakeFocus(focused) ? focused : ancestors.values().flatMap(near).find(canTakeFocus);
  heir?.focus({ preventScroll: true });
}

/** Makes `nodes` the children of `parent`. It reuses the nodes that are there, which keeps the focus, the selection and the scrolling. */
export const show = (parent, ...nodes) => keepingFocus(() => setChildren(parent, nodes));

function setChildren(parent, nodes) {
  const fresh = present(nodes).map((node) => (node instanceof Node ? node : new Text(node)));
  const unused = [...parent.childNodes];
  const kept = fresh.map((node) => {
    const index = unused.findIndex((old) => keyOf(old) === keyOf(node));
    if (index < 0) return node;
    const [old] = unused.splice(index, 1);
    update(old, node);
    return old;
  });
  for (const old of unused) old.remove();
  kept.forEach((node, index) => parent.childNodes[index] === node || parent.insertBefore(node, parent.childNodes[index]));
}
