// Text to paste into a shell or into Python. Names from the model are quoted for each.

import { hasKey } from "./api.js";

const forShell = (word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`);
const forCurl = (name) => (/^[\w./-]+$/.test(name) ? name : `"${name.replace(/["\\]/g, "\\$&")}"`);
const forPython = JSON.stringify;

export function curlLine({ files, options, has_samples: hasSamples }) {
  const part = (name) => `-F ${forShell(`files=@${forCurl(name)}${name.includes("/") ? `;filename=${forCurl(name)}` : ""}`)}`;
  return [
    "curl --fail -OJ",
    hasKey() && '-H "Authorization: Bearer $MODELKILN_API_KEY"',
    ...files.map(part),
    hasSamples && "-F samples=@samples.npz",
    Object.keys(options).length > 0 && `--form-string ${forShell(`options=${JSON.stringify(options)}`)}`,
    forShell(new URL("v1/convert", location.href).href),
  ].filter(Boolean).join(files.length > 1 || hasKey() ? " \\\n  " : " ");
}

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

export function pythonSnippet({ report, artifacts }, name) {
  const isEngine = name === "model.plan";
  // ONNX Runtime has no bfloat16 on a CPU.
  const model = name === "model.bf16.onnx" ? "model.onnx" : name;
  const trial = isEngine ? report.engine.trials[0]?.[0] ?? 0 : 0;
  const hasTrials = artifacts.some((file) => file.name === "validation.npz");
  const example = (spec, call = "") => hasTrials
    ? `trials[${forPython(`s${trial}${call}/in/${spec.name}`)}]`
    : `np.zeros(${forPython((spec.shape ?? []).map((size) => (Number.isInteger(size) ? size : 1)))}, ${forPython(spec.dtype.replace("string", "str"))})`;
  const state = report.state ?? [];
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
    opening,
    ...running.map((line) => (isEngine ? `    ${line}` : line)),
  ].join("\n");
}
