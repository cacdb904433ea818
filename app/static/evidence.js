// The parts of a report. Each gives null if the report has nothing for it.

import { prose } from "./advice.js";
import { card, code, codeBlock, h, list, table, unbroken } from "./dom.js";
import { bytes, count, figure, shape } from "./format.js";

const MOST_ROWS = 12;
const GROUNDS = { checked: "Proven by running the original", inferred: "Read from the model’s files", asked: "As you asked" };

/** @param {string} title @param {Schemas["TensorSpec"][]} specs */
export function tensors(title, specs) {
  if (!specs.length) return null;
  return card(title, table(["Name", "Type", "Shape"], specs.map((spec) => [code(spec.name), unbroken(spec.dtype), code(shape(spec.shape))])));
}

/** The decisions by their grounds. Assumptions stand beside the verdict. @param {JobReport | Schemas["Inspection"]} findings */
export function decisions({ decisions: all, edits }) {
  const groundOf = (/** @type {string} */ said) => edits.find((edit) => edit.summary === said)?.status ?? "";
  const groups = [...Object.entries(GROUNDS), ["", "Also worth knowing"]].map(([status, title]) => ({ title, own: all.filter((said) => groundOf(said) === status) }));
  return all.length > 0 && card("Decisions taken",
    groups.map(({ title, own }) => own.length > 0 && h("section.plot", { "aria-label": title }, h("h3", null, title), list(own.map(prose)))));
}

/** @param {JobReport} report */
export function errors({ validation, reduction, engine }) {
  const checks = [{ name: "model.onnx", check: validation }, { name: reduction?.artifact, check: reduction?.validation }, { name: "model.plan", check: engine?.validation }];
  const made = checks.filter(({ check }) => check?.outputs.length);
  if (!made.length) return null;
  return card("Error of each output",
    made.map(({ name, check }) => [made.length > 1 && h("h3", null, name), check?.outputs.map(bar)]),
    h(".scale", { "aria-hidden": true }, ["0.1%", "1%", "10%", "tolerance"].map((mark) => h("span", null, mark))),
    reduction && reduction.kept_in_fp32.length > 0 && h("details", null,
      h("summary", null, `${count(reduction.kept_in_fp32.length, "node")} kept in fp32`),
      list(reduction.kept_in_fp32.map(({ node, reason }) => [code(node), ` for ${reason}`]))));
}

/** @param {Schemas["OutputCheck"]} output */
function bar({ name, max_abs_error: error, tolerance_used: used, passed, top1_agreement: agreement, cosine_similarity: cosine }) {
  const length = h(passed ? ".good" : ".bad");
  length.style.width = `${used === null ? 100 : Math.min(Math.max(25 * (Math.log10(used) + 3), 0), 100)}%`;
  const share = used === null ? "outside the tolerance" : `${figure(100 * used)}% of the tolerance`;
  const facts = [error !== null && figure(error), share, agreement != null && `top-1 ${figure(100 * agreement)}%`,
    cosine != null && `cosine ${cosine.toFixed(4)}`].filter(Boolean).join(" · ");
  return h(".plot", null,
    h(".row.apart", null, code(name), h("span.muted.small", null, facts)),
    h(".track", { role: "img", "aria-label": `${name}: ${share}` }, length));
}

/** @param {JobReport} report */
export function figures({ optimisation }) {
  if (!optimisation) return null;
  const row = (/** @type {string} */ title, /** @type {(model: Schemas["ModelFigures"]) => string} */ show) => [title, unbroken(show(optimisation.before)), unbroken(show(optimisation.after))];
  return card("What optimising did to model.onnx",
    table(["", "As exported", "Optimised"], [
      row("Nodes", ({ nodes }) => nodes.toLocaleString()),
      row("Size", (model) => bytes(model.bytes)),
      row("Latency", (model) => `${figure(model.latency_ms)} ms`),
    ]),
    h("p.muted.small", null, `ONNX Runtime on the worker’s processor, at ${Object.values(optimisation.timed_shapes).map(shape).join(", ")}.`));
}

/** @param {JobReport} report */
export function engine({ engine: built }) {
  if (!built) return null;
  const outcome = built.gpu
    ? `${built.builder} built it for ${built.gpu} (compute capability ${built.compute_capability}).`
    : built.builder && `The trial build with ${built.builder} ${built.built ? `took ${built.build_seconds} s` : "was refused"}.`;
  const onTheGpu = built.gpu_latency_ms ? `, ${figure(built.gpu_latency_ms)} ms on the GPU alone` : "";
  const spans = built.profiles.flatMap((profile) => Object.entries(profile));
  return card("TensorRT engine",
    outcome && h("p", null, outcome),
    built.latency_ms != null && h("p", null, `${figure(built.latency_ms)} ms a run with transfers${onTheGpu}; ${figure(built.examples_per_second ?? 0)} examples a second.`),
    spans.length > 0 && table(["Input", "Smallest", "Best", "Largest"], spans.map(([name, span]) => [name, shape(span.min), shape(span.opt), shape(span.max)].map(code))),
    codeBlock("Build it on another device", built.trtexec));
}

/** @param {JobReport} report */
export function readiness({ readiness: found }) {
  if (!found) return null;
  const { ready, obstacles, notes, tensorrt_version: version } = found;
  const rows = obstacles.slice(0, MOST_ROWS).map(({ node, operator, reason }) => [node && code(node), operator && ` (${operator})`, node && ": ", prose(reason)]);
  const rest = obstacles.length > MOST_ROWS ? [`And ${obstacles.length - MOST_ROWS} more, in report.json.`] : [];
  return card("TensorRT readiness",
    h(".row", null,
      h(`span.badge.${ready ? "good" : "doubt"}`, null, ready ? "ready" : "not ready"),
      ready ? `Nothing known would stop TensorRT ${version}.` : `These would stop TensorRT ${version}.`),
    rows.length + notes.length > 0 && list([...rows, ...rest, ...notes]));
}
