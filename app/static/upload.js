import * as api from "./api.js";
import { card, fill, h, showingFailure } from "./dom.js";
import { bytes, count } from "./format.js";
import { jobList } from "./jobs.js";

const EXAMPLE = "digits.pb";
const FORMATS = "TensorFlow checkpoint, frozen .pb, SavedModel, Keras, TFLite, TensorFlow.js, PyTorch, Hugging Face folder, Paddle or ONNX; loose or zipped";

export async function showUpload(main, signal) {
  const [status, recent, options] = [h(".stack"), h(".stack"), optionsForm()];
  let sending = new AbortController();
  const sendFrom = (find) => showingFailure(status, async (event) => {
    sending.abort();
    sending = new AbortController();
    await send(await find(event), options, status, AbortSignal.any([signal, sending.signal]), () => sending.abort());
  });
  const picker = (label, settings) => {
    const input = h("input", { type: "file", hidden: true, ...settings, onchange: sendFrom(({ target }) => picked(target)) });
    return [h(settings.multiple ? "button.primary" : "button", { onclick: () => input.click() }, label), input];
  };
  const example = async () => [[EXAMPLE, await api.blob(`examples/${EXAMPLE}`)]];

  fill(main,
    h(".hero.stack", null,
      h("h1", null, "Turn a trained model into ONNX"),
      h("p.muted", null, "No options are needed, and each result is checked against the original.")),
    h("section.card.drop.stack", null,
      h("h2", null, "Drop a model’s files or its folder here"),
      h("p.muted.small", null, FORMATS),
      h(".row", null,
        picker("Choose files", { multiple: true }),
        picker("Choose a folder", { webkitdirectory: true }),
        h("button", { onclick: sendFrom(example) }, "Try an example"))),
    status, options.element, recent);

  for (const kind of ["dragover", "dragleave", "drop"]) {
    addEventListener(kind, () => main.classList.toggle("dragging", kind === "dragover"), { signal });
  }
  addEventListener("drop", sendFrom((event) => dropped(event.dataTransfer)), { signal });
  await jobList(5, signal, (jobs) => fill(recent, jobs && card("Recent jobs", jobs))).catch(() => {});
}

function picked(input) {
  const files = [...input.files].map((file) => [file.webkitRelativePath || file.name, file]);
  input.value = "";  // Otherwise choosing the same file again would do nothing.
  return files;
}

async function dropped(transfer) {
  const entries = [...transfer.items].map((item) => item.webkitGetAsEntry()).filter(Boolean);
  if (!entries.length) return [...transfer.files].map((file) => [file.name, file]);
  return (await Promise.all(entries.map(filesIn))).flat();
}

async function filesIn(entry) {
  if (entry.isFile) return [[entry.fullPath.slice(1), await new Promise((...ends) => entry.file(...ends))]];
  const [reader, files] = [entry.createReader(), []];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
    files.push(...(await Promise.all(some.map(filesIn))).flat());
  }
  return files;
}

async function send(found, options, status, signal, stop) {
  const files = found.filter(([name]) => !name.split("/").includes(".git"));
  if (!files.length) throw { message: "There is no file in that.", hint: "Choose the model’s files, or their folder." };
  const form = options.asForm();
  for (const [name, file] of files) form.append("files", file, name);
  const [bar, sent] = [h("progress", { "aria-label": "Upload" }), h("span.muted")];
  const cancel = h("button.quiet", { onclick: () => [stop(), fill(status)] }, "Cancel");
  fill(status, card(`Uploading ${count(files.length, "file")}`, bar, h(".row.apart", null, sent, cancel)));
  const job = await api.submit(form, (done, total) => {
    Object.assign(bar, { max: total, value: done });
    sent.textContent = `${bytes(done)} of ${bytes(total)}`;
  }, signal);
  location.hash = `#/jobs/${job.id}`;
}

function optionsForm() {
  const choice = (choices) => h("select", null, Object.entries(choices).map(([value, text]) => h("option", { value }, text)));
  const precision = choice({ "": "As the model is", fp16: "fp16", bf16: "bf16", int8: "int8 (needs samples)" });
  const target = choice({ "": "TensorRT", cpu: "A CPU" });
  const tensorrt = choice({ "": "No engine", check: "Trial build, without a GPU", true: "Build an engine" });
  const samples = h("input", { type: "file", multiple: true });
  const task = h("input", { type: "text", spellcheck: false, placeholder: "As its config.json says" });
  const code = h("input", { type: "text", spellcheck: false, placeholder: "true, layers.py or model.py:Net" });
  const more = h("textarea", { rows: 3, spellcheck: false, placeholder: '{"opset": 18, "outputs": ["scores"]}' });
  const field = (label, control) => h("label", null, label, control);
  return {
    element: h("details.card", null, h("summary", null, "Options"), h(".stack", null,
      h(".fields", null, field("Precision", precision), field("Made for", target), field("TensorRT", tensorrt), field("Real inputs: pictures, text, WAV, CSV or .npz", samples)),
      h(".fields", null, field("Hugging Face task", task), field("Run uploaded code", code)),
      field("Other options, as JSON", more))),
    asForm() {
      const form = new FormData();
      const controls = Object.entries({ precision, target, tensorrt, task, code });
      const chosen = Object.fromEntries(controls.map(([key, control]) => [key, control.value.trim() || undefined]));
      form.append("options", JSON.stringify({ ...chosen, ...parsedOptions(more.value) }));
      for (const file of samples.files) form.append("samples", file);
      return form;
    },
  };
}

function parsedOptions(text) {
  try {
    return JSON.parse(text.trim() || "{}");
  } catch (error) {
    throw { message: `The options are not valid JSON: ${error.message}.`, hint: 'Write one object, such as `{"opset": 17}`.' };
  }
}
