// The first view: choose a model, with samples and options if any.

import * as api from "./api.js";
import { card, fill, h } from "./dom.js";
import { showingFailure } from "./failures.js";
import { filesOf, picker, sorted } from "./files.js";
import { count } from "./format.js";
import { jobList } from "./job_list.js";
import { optionsForm } from "./options.js";
import { send } from "./sending.js";

const EXAMPLE = "digits.pb";
const FORMATS = {
  tf_checkpoint: "TensorFlow checkpoint", tf_graph: "frozen .pb", tf_saved_model: "SavedModel", keras: "Keras",
  tflite: "TFLite", pytorch: "PyTorch", paddle: "Paddle", onnx: "ONNX",
};

/** @param {HTMLElement} main @param {AbortSignal} signal */
export async function showUpload(main, signal) {
  const can = await api.capabilities(signal);
  const [failure, ready, recent, options] = [h(".stack"), h("p.row", { role: "status" }), h(".stack"), optionsForm(can)];
  /** @type {Named[]} */
  let samples = [];
  const keep = (/** @type {Named[]} */ chosen) => {
    samples = chosen;
    fill(ready, samples.length > 0 && [`${count(samples.length, "sample file")} will go with the model. Now choose that.`,
      h("button.quiet", { onclick: () => keep([]) }, "Remove the samples")]);
  };
  const convert = (/** @type {Named[]} */ files) => send("v1/jobs", options.read(), { files, samples });
  const take = showingFailure(failure, async (event) => {
    const found = sorted(await filesOf(event));
    keep([...samples, ...found.samples]);
    if (found.files.length) await convert(found.files);
  });
  const takeSamples = showingFailure(failure, async (event) => keep([...samples, ...await filesOf(event)]));
  const tryExample = showingFailure(failure, async () => convert([[EXAMPLE, await api.blob(`examples/${EXAMPLE}`)]]));

  fill(main,
    h(".hero.stack", null,
      h("h1", null, "Turn a trained model into ONNX"),
      h("p.muted", null, "No options are needed, and each result is checked against the original.")),
    !can.workers.length && h("p.card.doubt", null, "No worker is running, so a new job will wait until one is."),
    h("section.card.drop.stack", null,
      h("h2", null, "Drop a model’s files or its folder here"),
      h("p.muted.small", null, formatsOf(can)),
      h(".row", null,
        picker("Choose files", { multiple: true }, take, "primary"),
        picker("Choose a folder", { webkitdirectory: true }, take),
        h("button", { onclick: tryExample }, "Try an example"),
        picker("Add samples", { multiple: true }, takeSamples)),
      h("p.muted.small", null, "Samples are real inputs: pictures, text, WAV, CSV or .npz files. int8 is calibrated on them. Add them first."),
      ready),
    failure, h("details.card", null, h("summary", null, "Options"), options.element), recent);

  for (const kind of ["dragover", "dragleave", "drop"]) {
    addEventListener(kind, () => main.classList.toggle("dragging", kind === "dragover"), { signal });
  }
  addEventListener("drop", take, { signal });
  const jobs = jobList(5, signal, (isEmpty) => (recent.hidden = isEmpty));
  recent.hidden = true;
  fill(recent, card("Recent jobs", jobs.element));
  await jobs.follow();
}

/** @param {Capabilities} can */
function formatsOf(can) {
  /** @type {[string, boolean][]} */
  const all = Object.entries(FORMATS).map(([format, name]) => [name, can.formats.some((each) => each === format)]);
  all.push(["Hugging Face folder", can.huggingface || !can.workers.length]);
  const [offered, lacking] = [true, false].map((side) => all.filter(([, is]) => is === side).map(([name]) => name).join(", "));
  return `${offered}; loose or zipped.${lacking && ` This service’s workers lack the libraries for: ${lacking}.`}`;
}
