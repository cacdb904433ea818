// Text to paste into a shell or into Python. Names from the model are quoted for each.

import { hasKey } from "./key.js";

const forShell = (/** @type {string} */ word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const forCurl = (/** @type {string} */ name) => (/^[\w./-]+$/.test(name) ? name : `"${name.replace(/["\\]/g, "\\$&")}"`);
const forPython = JSON.stringify;

/** The file that /v1/convert answers with. A model in two files comes as Triton's zip. @param {Job} job */
function answerOf({ options: { precision = "fp32", target, tensorrt }, artifacts }) {
  if (tensorrt && tensorrt !== "check" && !tensorrt.check) return "model.plan";
  const name = precision === "fp32" && target !== "cpu" ? "model.onnx" : `model.${precision}.onnx`;
  return artifacts.some((file) => file.name === `${name}.data`) ? "triton.zip" : name;
}

/** A command that makes the job again from the same files. It prints any error, and then leaves no file. @param {Job} job */
export function curlLine(job) {
  const address = (/** @type {string} */ path) => forShell(new URL(path, location.href).href);
  const start = ["curl -sS --fail-with-body", ...(hasKey() ? ['-H "Authorization: Bearer $MODELKILN_API_KEY"'] : [])];
  const [options, joined] = [JSON.stringify(job.options), (/** @type {string[]} */ ...words) => words.join(" \\\n  ")];
  // The job lists only so many names, and samples of one name cannot all lie in one folder.
  if (job.file_count > job.files.length || job.sample_count > new Set(job.samples).size) {
    return joined("# It converts the stored files again, and prints the new job.\n" + start.join(" "), `--data-raw ${forShell(options)}`, address(`v1/jobs/${job.id}/rerun`));
  }
  const parts = (/** @type {string} */ field, /** @type {string[]} */ names) => names.map((name) => (
    `-F ${forShell(`${field}=@${forCurl(name)}${name.includes("/") ? `;filename=${forCurl(name)}` : ""}`)}`));
  const form = [...start, ...(options === "{}" ? [] : [`--form-string ${forShell(`options=${options}`)}`]), ...parts("files", job.files), ...parts("samples", job.samples)];
  if (job.is_inspection) return joined(...form, address("v1/inspect"));
  const name = answerOf(job);
  const target = job.files.includes(name) ? `converted.${name}` : name;  // The upload must not be overwritten.
  return joined(...form, `${address(`v1/convert${name === "triton.zip" ? "?artifact=triton.zip" : ""}`)} -o answer`,
    `&& mv answer ${target} || { cat answer; rm -f answer; false; }`);
}

/** @param {Schemas["TritonModel"]} served */
export const tritonSnippet = ({ name, artifact }) => [
  `python3 -m zipfile -e triton.zip model_repository  # It has ${artifact}, under the name ${name}.`,
  "tritonserver --model-repository=model_repository",
].join("\n");

/** @param {JobReport} report @param {boolean} isEngine */
function feedingBack(report, isEngine) {
  const pairs = report.state.map((pair) => `${forPython(pair.input)}: ${forPython(pair.output)}`);
  return [
    ...(isEngine ? [] : ["names = [output.name for output in session.get_outputs()]"]),
    `fed_back = {${pairs.join(", ")}}`,
    'state = dict(np.load("initial_state.npz"))',
    "for inputs in calls:",
    `    results = ${isEngine ? "dict(runner.infer(inputs | state))" : "dict(zip(names, session.run(names, inputs | state)))"}`,
    "    state = {name: np.array(results.pop(output)) for name, output in fed_back.items()}",
    "    print(results)",
  ];
}

/** @param {Job} job @param {JobReport} report @param {string} name The file to run. */
export function pythonSnippet({ artifacts }, report, name) {
  const isEngine = name === "model.plan";
  const model = name === "model.bf16.onnx" ? "model.onnx" : name;
  const trial = isEngine ? report.engine?.trials[0]?.[0] ?? 0 : 0;
  const hasTrials = artifacts.some((file) => file.name === "validation.npz");
  const example = (/** @type {Schemas["TensorSpec"]} */ spec, call = "") => hasTrials
    ? `trials[${forPython(`s${trial}${call}/in/${spec.name}`)}]`
    : `np.zeros(${forPython((spec.shape ?? []).map((size) => (Number.isInteger(size) ? size : 1)))}, ${forPython(spec.dtype.replace("string", "str"))})`;
  const { state } = report;
  const fed = report.inputs.filter((spec) => !state.some((pair) => pair.input === spec.name));
  const opening = isEngine ? 'with TrtRunner(EngineFromPath("model.plan")) as runner:' : `session = onnxruntime.InferenceSession(${forPython(model)})`;
  const once = isEngine ? "print(runner.infer(inputs))" : `print(session.run(${forPython(report.outputs.map((spec) => spec.name))}, inputs))`;
  const running = state.length ? feedingBack(report, isEngine) : [once];
  // A decoder's second call is not like its first, so a model with state gets a trial's first two.
  const hasSecond = state.length && hasTrials && report.validation.longest_sequence;
  const inputs = state.length
    ? ["calls = [", ...["", ...(hasSecond ? [".1"] : [])].flatMap((call) => ["    {", ...fed.map((spec) => `        ${forPython(spec.name)}: ${example(spec, call)},`), "    },"]), "]"]
    : ["inputs = {", ...fed.map((spec) => `    ${forPython(spec.name)}: ${example(spec)},`), "}"];
  return [
    "import numpy as np",
    isEngine ? "from polygraphy.backend.trt import EngineFromPath, TrtRunner" : "import onnxruntime",
    "",
    ...(hasTrials ? ['trials = np.load("validation.npz")  # Inputs that it was checked on. Put your own in their place.'] : []),
    ...inputs,
    ...(model === name ? [] : [`# ONNX Runtime has no bfloat16 on a CPU, so this runs ${model}. ${name} is for TensorRT.`]),
    opening,
    ...running.map((line) => (isEngine ? `    ${line}` : line)),
  ].join("\n");
}
