// A job that has ended: the verdict, its warnings and the files first, then the evidence.

import { prose } from "./advice.js";
import { card, codeBlock, h, list } from "./dom.js";
import { decisions, engine, errors, figures, readiness, tensors } from "./evidence.js";
import { count, figure } from "./format.js";
import { downloads, largestError, mainModel } from "./models.js";
import { cures, rerunForm } from "./rerun.js";
import { curlLine, pythonSnippet, tritonSnippet } from "./snippets.js";
import { graphButtons } from "./viewer.js";

/** @type {Record<string, string>} */
const HEADLINES = {
  unrecognized_model: "No model was found", corrupt_model: "A file is damaged", missing_files: "Part of the model is missing",
  needs_options: "It needs your decision", invalid_options: "The options do not fit", unsupported_op: "An operator cannot be converted",
  unsafe_model: "It would run uploaded code", validation_failed: "The result was not shown to be right",
  tensorrt_unavailable: "No worker can build the engine", engine_build_failed: "The engine could not be built",
  limit_exceeded: "It went past a limit",
};

/** @param {Job} job @param {Capabilities} can @returns {Child} */
export function result(job, can) {
  const [findings, report] = [job.report ?? job.inspection, job.report];
  const model = job.status === "succeeded" ? mainModel(job) : undefined;
  const columns = (/** @type {Child[]} */ ...cards) => cards.some(Boolean) && h(".columns", null, cards);
  return [
    verdict(job, can),
    downloads(job),
    !model && rerunForm(job, can, true),
    findings && [columns(tensors("Inputs", findings.inputs), tensors("Outputs", findings.outputs)), decisions(findings)],
    report && [columns(errors(report), figures(report)), engine(report), report.reduction?.target !== "cpu" && readiness(report)],
    card(model ? "Use it" : "Repeat it",
      report && model && codeBlock("Run this model", pythonSnippet(job, report, model.file.name)),
      report?.triton && model && codeBlock("Serve it with Triton", tritonSnippet(report.triton)),
      codeBlock("Repeat this job", curlLine(job))),
    model && rerunForm(job, can, false),
  ];
}

/** @param {Job} job @param {Capabilities} can */
function verdict(job, can) {
  const [failure, findings] = [h(".stack"), job.report ?? job.inspection];
  const assumed = (findings?.edits ?? []).filter((edit) => edit.status === "assumed").map((edit) => edit.summary);
  const warnings = (findings?.warnings ?? []).filter((warning) => !assumed.includes(warning));
  const [tone, headline, ...text] = judgement(job, assumed.length + warnings.length);
  const doubts = (/** @type {string} */ title, /** @type {string[]} */ own) => own.length > 0 && h("section.plot", { "aria-label": title }, h("h3", null, title), list(own.map(prose)));
  return h(`section.card.stack.verdict.${tone}`, null,
    h("h2", { role: "status" }, headline),
    text.map((line) => h("p", null, prose(line))),
    cures(job, can, failure),
    doubts("Warnings", warnings), doubts("Assumed, and not proven", assumed),
    graphButtons(job, failure), failure);
}

/** The verdict's tone, its headline and its sentences. @param {Job} job @param {number} doubts */
function judgement(job, doubts) {
  const [error, model] = [job.error ?? job.inspection?.obstacle, mainModel(job)];
  if (job.status === "cancelled") return ["", "Cancelled"];
  if (error) return [error.code === "needs_options" ? "doubt" : "bad", HEADLINES[error.code] ?? "It failed", error.message, error.hint];
  if (!model) return ["", "Inspected", "Convert it with the form below."];
  const { verdict: passed, reason, trials, batch_sizes: batches, inputs } = model.check;
  if (passed !== "passed") return ["doubt", "Converted, but not checked", reason ?? ""];
  const sizes = batches.length ? ` at batch ${new Intl.ListFormat("en-GB").format(batches.map(String))}` : "";
  const within = ["fp32", undefined].includes(job.options.precision) ? "" : ` within the limits for ${job.options.precision}`;
  return [
    doubts ? "doubt" : "good",
    `✓ It matches the original${within}${doubts ? `, with ${count(doubts, "warning")}` : ""}`,
    `In ${count(trials, "trial")} on ${inputs === "samples" ? "your samples" : "generated inputs"}${sizes}, the largest difference of ${model.file.name} was ${figure(largestError(model.check) ?? 0)}.`,
  ];
}
