// A job's files. Each model has its own verdict, error, size and latency.

import * as api from "./api.js";
import { card, h, table, unbroken } from "./dom.js";
import { showingFailure } from "./failures.js";
import { badge, bytes, figure } from "./format.js";
import { hasKey } from "./key.js";
import { scatter } from "./plot.js";

/** @typedef {{file: Artifact, check: Validation, size: number, latency?: number | null, on: string}} Model */

/** The models that a job has made, from the plain one to the engine. @param {Job} job @returns {Model[]} */
function modelsOf({ report, artifacts }) {
  if (!report) return [];
  const { validation, optimisation, reduction, engine } = report;
  const known = [
    // The reduced model was timed in turns with the full one, so those two figures belong together.
    { name: "model.onnx", check: validation, latency: (reduction?.figures?.before ?? optimisation?.after)?.latency_ms, on: "CPU" },
    { name: reduction?.artifact, check: reduction?.validation, latency: reduction?.figures?.after.latency_ms, on: "CPU" },
    { name: "model.plan", check: engine?.validation, latency: engine?.latency_ms, on: "GPU" },
  ];
  return known.flatMap(({ name, check, ...rest }) => {
    const [file, weights] = [name, `${name}.data`].map((own) => artifacts.find((each) => each.name === own));
    return file && check ? [{ file, check, size: file.size + (weights?.size ?? 0), ...rest }] : [];
  });
}

/** The one that was asked for. A model in fp32 for a trial build is only a step on the way. @param {Job} job */
export function mainModel(job) {
  const isPlain = (job.options.precision ?? "fp32") === "fp32" && job.options.target !== "cpu";
  return modelsOf(job).filter(({ file }) => !(isPlain && file.name === "model.fp32.onnx")).at(-1);
}

/** @param {Validation} check */
export function largestError({ outputs }) {
  const errors = outputs.flatMap((output) => output.max_abs_error ?? []);
  return errors.length && errors.length === outputs.length ? Math.max(...errors) : null;
}

/** @param {Job} job */
export function downloads(job) {
  if (!job.artifacts.length) return null;
  const [models, failure, best] = [modelsOf(job), h(".stack"), job.status === "succeeded" && mainModel(job)?.file];
  const rows = models.map(({ file, check, size, latency, on }) => {
    const [error, name] = [largestError(check), job.error && check.verdict !== "passed" ? file.name.replace(".onnx", ".unverified.onnx") : file.name];
    return [link(file, name, file === best, failure), badge(check.verdict), error === null ? "–" : unbroken(figure(error)),
      unbroken(bytes(size)), latency ? `${figure(latency)} ms on the ${on}` : "–"];
  });
  const others = job.artifacts.filter((file) => !models.some((model) => model.file === file));
  const plotted = (/** @type {(model: Model) => number | null | undefined} */ of) => models.flatMap((model) => {
    const [x, y] = [of(model), largestError(model.check)];
    return x && y !== null ? [{ name: model.file.name, x, y }] : [];
  });
  const plots = [scatter("size", plotted((model) => model.size), bytes), scatter("latency", plotted((model) => model.latency), (ms) => `${figure(ms)} ms`)];
  return card("Files",
    rows.length > 0 && h(".models", null, table(["Model", "Verdict", "Largest error", "Size", "Latency"], rows)),
    plots.some(Boolean) && h(".columns", null, plots),
    h(".row", null, others.map((file) => link(file, file.name, false, failure, h("small", null, bytes(file.size))))), failure);
}

/** @param {Artifact} file @param {string} name @param {boolean} isMain @param {Element} failure @param {Child} [more] */
function link(file, name, isMain, failure, more) {
  const element = h(isMain ? "a.button.primary" : "a.button", { href: file.url, download: name }, name, more);
  if (hasKey() || name !== file.name) {
    element.onclick = showingFailure(failure, async () => {
      const href = URL.createObjectURL(await api.blob(file.url));
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    });
  }
  return element;
}
