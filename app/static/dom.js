// Everything on the page is built with `h`, which makes text of every string. No markup is ever parsed.

/**
 * @template {string} Selector
 * @param {Selector} selector A tag with classes, as in "p.muted". Without a tag it is a div.
 * @param {Record<string, unknown> | null} [properties]
 * @param {...Child} children
 * @returns {ElementOf<Selector>}
 */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (/^(aria-|data-|role$)/.test(name)) element.setAttribute(name, String(value));
    else Reflect.set(element, name, value);
  }
  element.append(...flattened(children));
  return /** @type {ElementOf<Selector>} */ (element);
}

/** @param {Child} child @returns {(Node | string)[]} */
const flattened = (child) => (Array.isArray(child) ? child.flatMap(flattened) : child && child !== true ? [child] : []);

/**
 * Replace an element's content. If the keyboard's focus was in it, it goes to the same control in the new content.
 * @param {Element} element @param {...Child} children
 */
export function fill(element, ...children) {
  const focused = document.activeElement;
  const hadFocus = focused !== element && element.contains(focused);
  element.replaceChildren(...flattened(children));
  if (!focused || !hadFocus) return;
  const controls = [...element.querySelectorAll("a, button, input, select, textarea, summary, [tabindex]")];
  const same = controls.find((each) => each === focused) ?? controls.find((each) => keyOf(each) === keyOf(focused));
  /** @type {HTMLElement | null} */ (same ?? element.closest("[tabindex]"))?.focus({ preventScroll: true });
}

/** @param {Element} control */
const keyOf = (control) => control.getAttribute("data-key") ?? control.getAttribute("aria-label") ?? control.textContent;

/** An element of index.html. @param {string} id */
export const part = (id) => /** @type {HTMLElement} */ (document.getElementById(id));

/** @param {string} title @param {...Child} content */
export const card = (title, ...content) => h("section.card.stack", null, h("h2", null, title), content);

/** @param {Child[]} items */
export const list = (items) => h("ul", null, items.map((item) => h("li", null, item)));

/** @param {string} text */
export const code = (text) => h("code", null, text);

/** @param {string} text */
export const unbroken = (text) => h("span.unbroken", null, text);

/** @param {string[]} headings @param {Child[][]} rows */
export function table(headings, rows) {
  return h("table", null,
    h("thead", null, h("tr", null, headings.map((heading) => h("th.unbroken", { scope: "col" }, heading)))),
    h("tbody", null, rows.map((cells) => h("tr", null, cells.map((cell, at) => h("td", { "data-heading": headings[at] }, cell))))));
}

/** @param {string} title @param {string} text */
export function codeBlock(title, text) {
  const block = h("pre", { tabIndex: 0, "aria-label": title }, text);
  const copy = h("button.quiet", { "aria-label": `Copy: ${title}` }, "Copy");
  copy.onclick = async () => {
    getSelection()?.selectAllChildren(block);  // Without HTTPS there is no clipboard to write to.
    await navigator.clipboard?.writeText(text);
    copy.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
  return h(".plot", null, h(".row.apart", null, h("h3", null, title), copy), block);
}

/** @param {number} milliseconds */
export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
