// Everything on the page is built with `h`, which makes text of every string. No markup is ever parsed.

export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("aria-") || name === "role") element.setAttribute(name, value);
    else element[name] = value;
  }
  fill(element, ...children);
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
}

export const card = (title, ...content) => h("section.card.stack", null, h("h2", null, title), content);
export const list = (items) => h("ul", null, items.map((item) => h("li", null, item)));

/** Messages mark options and commands with backticks. */
export const prose = (text) => text.split("`").map((part, index) => (index % 2 ? h("code", null, part) : part));

export function table(headings, rows) {
  return h("table", null,
    h("thead", null, h("tr", null, headings.map((heading) => h("th.unbroken", { scope: "col" }, heading)))),
    h("tbody", null, rows.map((cells) => h("tr", null, cells.map((cell) => h("td", null, cell))))));
}

export function codeBlock(title, text) {
  const block = h("pre", { tabIndex: 0, "aria-label": title }, text);
  const copy = h("button.quiet", { "aria-label": `Copy: ${title}` }, "Copy");
  copy.onclick = async () => {
    getSelection().selectAllChildren(block);  // Without HTTPS there is no clipboard to write to.
    await navigator.clipboard?.writeText(text);
    copy.textContent = navigator.clipboard ? "Copied" : "Selected";
  };
  return h(".plot", null, h(".row.apart", null, h("h3", null, title), copy), block);
}

export function problem(error) {
  return h(".card.stack.bad", { role: "alert" }, h("p", null, prose(error.message)), error.hint && h("p", null, prose(error.hint)));
}

/** A handler whose failure is shown in `place`. */
export const showingFailure = (place, action) => async (event) => {
  event?.preventDefault();
  fill(place);
  try {
    await action(event);
  } catch (error) {
    if (error.name === "AbortError") return;
    fill(place, problem(error));
    place.scrollIntoView({ block: "nearest" });
  }
};
