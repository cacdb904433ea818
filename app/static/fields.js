// The options that the page has controls for, with the page's own words for them and their values.

/**
 * @typedef {object} Field
 * @property {string} path Its place in the options, as in "validation.strict".
 * @property {string} label
 * @property {[unknown, string][]} [choices] Values with their names. The first is what holds without the option.
 * @property {boolean} [ticked] For a tick box: the value that a tick stands for.
 * @property {"numbers" | "pairs" | "tensors"} [kind] How its text is read, unless it is taken as it is.
 * @property {string} [example]
 */

/** @type {Record<string, Field[]>} */
export const GROUPS = {
  "The result": [
    { path: "precision", label: "Precision", choices: [["fp32", "As the model is"], ["fp16", "fp16"], ["bf16", "bf16"], ["int8", "int8"]] },
    { path: "target", label: "Made for", choices: [["tensorrt", "TensorRT"], ["cpu", "A CPU"]] },
    { path: "quantization", label: "Ranges for int8", choices: [["static", "From samples"], ["dynamic", "At each call, on a CPU"]] },
    { path: "tensorrt", label: "TensorRT engine", choices: [[false, "None"], ["check", "A trial build, without a GPU"], [true, "Build one"]] },
    { path: "labels", label: "Labels", kind: "pairs", example: "name=Detector, team=vision" },
  ],
  "The model": [
    { path: "task", label: "Hugging Face task", example: "As its config.json says" },
    { path: "code", label: "Run uploaded code", example: "true, layers.py or model.py:Net" },
    { path: "model", label: "Model file", example: "If there are several" },
    { path: "weights", label: "Weights file", example: "If there are several" },
    { path: "inputs", label: "Inputs", kind: "tensors", example: "image[batch,224,224,3]" },
    { path: "outputs", label: "Outputs", example: "scores, boxes" },
    { path: "opset", label: "Opset", example: "17" },
    { path: "triton.name", label: "Name in Triton", example: "model" },
    { path: "dynamic_batch", label: "Keep a fixed batch size", ticked: false },
    { path: "use_cache", label: "Leave out a language model’s cache", ticked: false },
    { path: "inference_mode", label: "Switch off dropout that is wired in", ticked: true },
    { path: "validation.strict", label: "Fail on any warning", ticked: true },
    { path: "validation.required", label: "Take a model that cannot be checked", ticked: false },
  ],
  "Preparing samples, where the model’s folder does not say how": [
    { path: "preprocess.scale", label: "Scale", example: "1/255" },
    { path: "preprocess.mean", label: "Mean", kind: "numbers", example: "0.485, 0.456, 0.406" },
    { path: "preprocess.std", label: "Standard deviation", kind: "numbers", example: "0.229, 0.224, 0.225" },
    { path: "preprocess.resize", label: "Resize to", kind: "numbers", example: "256" },
    { path: "preprocess.crop", label: "Crop to", kind: "numbers", example: "224, 224" },
    { path: "preprocess.channels", label: "Channels", choices: [[undefined, "RGB or grey, by the input"], ["bgr", "BGR"]] },
    { path: "preprocess.layout", label: "Layout", choices: [[undefined, "By the input"], ["nchw", "Channels first"], ["nhwc", "Channels last"]] },
    { path: "preprocess.columns", label: "Columns", example: "age, income" },
    { path: "preprocess.sampling_rate", label: "Sampling rate", example: "16000" },
    { path: "preprocess.embed", label: "Let the result prepare pictures itself", ticked: true },
  ],
};
export const FIELDS = Object.values(GROUPS).flat();

/** @param {unknown} value @returns {value is Options} */
const isAnObject = (value) => typeof value === "object" && value !== null && !Array.isArray(value);

/** Options as paths with their values. @param {Options} options @returns {[string, unknown][]} */
export function leavesOf(options) {
  return Object.entries(options).flatMap(([key, value]) => (
    isAnObject(value) && FIELDS.some(({ path }) => path.startsWith(`${key}.`))
      ? Object.entries(value).map(([inner, each]) => /** @type {[string, unknown]} */ ([`${key}.${inner}`, each]))
      : [[key, value]]));
}

/** The reverse of `leavesOf`. A later value replaces an earlier one. @param {[string, unknown][]} leaves */
export function optionsOf(leaves) {
  /** @type {Options} */
  const options = {};
  for (const [path, value] of leaves) {
    const [key, inner] = path.split(/\.(.*)/);
    options[key] = inner ? { ...options[key], [inner]: value } : value;
  }
  return options;
}

/** A value as its control shows it, or null if that cannot hold it. @param {Field | undefined} field @param {any} value */
export function asText(field, value) {
  if (field?.kind === "pairs") {
    const pairs = Object.entries(value).map(([key, each]) => `${key}=${each}`);
    return pairs.some((pair) => pair.includes(",")) ? null : pairs.join(", ");
  }
  /** @param {any} each */
  const written = (each) => (field?.kind === "tensors" && each.name && !each.dtype
    ? each.name + (each.shape ? `[${each.shape.map((/** @type {unknown} */ size) => size ?? -1)}]` : "") : each);
  const parts = [value].flat().map(written);
  return parts.some(isAnObject) ? null : parts.join(", ");
}

/** @param {Field} field @param {string} text */
export function fromText({ kind, label }, text) {
  if (kind === "numbers") return text.split(/[\s,×x]+/).filter(Boolean);
  if (kind !== "pairs") return text;
  const pairs = text.split(",").filter((pair) => pair.trim()).map((pair) => pair.split(/=(.*)/).map((each) => each.trim()));
  if (pairs.some((pair) => pair.length < 2)) throw { message: `Each of the ${label} needs a name and a value.`, hint: "Write them as team=vision, run=42." };
  return Object.fromEntries(pairs);
}

/** Options in the page's own words. @param {[string, unknown][]} leaves */
export function described(leaves) {
  return leaves.map(([path, value]) => {
    const field = FIELDS.find((each) => each.path === path);
    const label = field?.label ?? path.replaceAll(/[._]/g, " ");
    if (field?.ticked !== undefined) return field.ticked === value ? label : `Do not ${label[0].toLowerCase()}${label.slice(1)}`;
    const named = field?.choices?.find(([own]) => own === value)?.[1];
    const text = asText(field, value) ?? JSON.stringify(value).replaceAll(/["{}]/g, "").replaceAll(/([:,])/g, "$1 ");
    return value === true && !named ? label : `${label}: ${named ?? text}`;
  }).join("; ");
}
