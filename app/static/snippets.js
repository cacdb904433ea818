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

export function pythonSnippet({ report, artifacts }, name) {
  const isEngine = name === "model.plan";
  // ONNX Runtime has no bfloat16 on a CPU.
  const model = name === "model.bf16.onnx" ? "model.onnx" : name;
  const trial = isEngine ? report.engine.trials[0]?.[0] ?? 0 : 0;
  const hasTrials = artifacts.some((file) => file.name === "validation.npz");
  const example = (spec) => hasTrials
    ? `trials[${forPython(`s${trial}/in/${spec.name}`)}]`
    : `np.zeros(${forPython((spec.shape ?? []).map((size) => (Number.isInteger(size) ? size : 1)))}, ${forPython(spec.dtype.replace("string", "str"))})`;
  const running = isEngine
    ? ['with TrtRunner(EngineFromPath("model.plan")) as runner:', "    print(runner.infer(inputs))"]
    : [`session = onnxruntime.InferenceSession(${forPython(model)})`, `print(session.run(${forPython(report.outputs.map((spec) => spec.name))}, inputs))`];
  return [
    "import numpy as np",
    isEngine ? "from polygraphy.backend.trt import EngineFromPath, TrtRunner" : "import onnxruntime",
    "",
    ...(hasTrials ? ['trials = np.load("validation.npz")  # Inputs that it was checked on. Put your own in their place.'] : []),
    "inputs = {",
    ...report.inputs.map((spec) => `    ${forPython(spec.name)}: ${example(spec)},`),
    "}",
    ...running,
  ].join("\n");
}
