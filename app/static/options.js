// The form of options. It offers what this deployment can do, and says why the rest is off.

import { h } from "./dom.js";
import { FIELDS, GROUPS, asText, fromText, leavesOf, optionsOf } from "./fields.js";

/** @typedef {import("./fields.js").Field} Field */

/** Why an option, or one of its values, cannot be used here. @param {Capabilities} can @param {string} path @param {unknown} [value] */
export function whyOff(can, path, value) {
  if (!can.workers.length) return null;  // A job may wait for whichever worker comes.
  if (path === "code" && !can.code) return "This service does not run uploaded code. Its operator can allow that with MODELKILN_ALLOW_CODE.";
  if (["task", "use_cache"].includes(path) && !can.huggingface) return "This service’s workers cannot read Hugging Face folders.";
  if (path === "tensorrt" && value === true && !can.tensorrt.includes("build")) return ["No worker has a GPU to build one on.", ...can.gpu_faults].join(" ");
  if (path === "tensorrt" && value === "check" && !can.tensorrt.includes("check")) return "No worker has TensorRT-RTX for a trial build.";
  return null;
}

/** @param {Field} field @param {unknown} value */
const canHold = (field, value) => (field.choices?.some(([own]) => own === value)
  ?? (field.ticked === undefined ? asText(field, value) !== null : field.ticked === value));

/** One control, and a function that reads it. @param {Field} field @param {unknown} value @param {Capabilities} can */
function control(field, value, can) {
  const { path, label, choices, ticked, example } = field;
  const reasons = [whyOff(can, path), ...(choices ?? []).map(([own]) => whyOff(can, path, own))].filter(Boolean);
  const common = { disabled: Boolean(whyOff(can, path)) && value === undefined, "aria-label": label };
  const labelled = (/** @type {HTMLElement} */ input) => h(ticked === undefined ? "label" : "label.tick", null,
    ticked === undefined ? [label, input] : [input, label], reasons.length > 0 && h("span.muted.small", null, reasons.join(" ")));
  if (choices) {
    const select = h("select", common, choices.map(([own, text]) => h("option",
      { value: String(own), selected: own === value, disabled: Boolean(whyOff(can, path, own)) && own !== value }, text)));
    return { element: labelled(select), read: () => (select.selectedIndex > 0 ? choices[select.selectedIndex][0] : undefined) };
  }
  const input = h("input", ticked === undefined
    ? { ...common, type: "text", spellcheck: false, placeholder: example, value: value === undefined ? "" : asText(field, value) }
    : { ...common, type: "checkbox", checked: value === ticked });
  const typed = () => (input.value.trim() ? fromText(field, input.value.trim()) : undefined);
  return { element: labelled(input), read: ticked === undefined ? typed : () => (input.checked ? ticked : undefined) };
}

/** @param {Capabilities} can @param {Options} given The options to begin with. */
export function optionsForm(can, given = {}) {
  const leaves = leavesOf(given);
  const held = new Map(leaves.filter(([path, value]) => FIELDS.some((field) => field.path === path && canHold(field, value))));
  const rest = leaves.filter(([path]) => !held.has(path));
  const controls = new Map(FIELDS.map((field) => [field, control(field, held.get(field.path), can)]));
  const more = h("textarea", { rows: 2, spellcheck: false, value: rest.length ? JSON.stringify(optionsOf(rest)) : "" });
  const [first, ...others] = Object.entries(GROUPS).map(([title, fields]) => ({
    title, open: fields.some(({ path }) => held.has(path)), element: h(".fields", null, fields.map((field) => controls.get(field)?.element)),
  }));
  return {
    element: h(".stack", null, first.element,
      others.map(({ title, open, element }) => h("details", { open }, h("summary", null, title), element)),
      h("details", { open: rest.length > 0 }, h("summary", null, "The API’s further options"), h("label", null, "Other options, as JSON", more))),
    read: () => optionsOf([
      ...leavesOf(parsed(more.value)),
      ...[...controls].flatMap(([{ path }, { read }]) => (read() === undefined ? [] : [/** @type {[string, unknown]} */ ([path, read()])])),
    ]),
  };
}

/** @param {string} text @returns {Options} */
function parsed(text) {
  try {
    return { ...JSON.parse(text.trim() || "{}") };
  } catch (error) {
    throw { message: `The other options are not valid JSON: ${/** @type {Error} */ (error).message}.`, hint: "Write one object, with its keys in double quotes." };
  }
}
