// A job that has ended: the verdict and the downloads first, then the evidence.

import * as api from "./api.js";
import { card, codeBlock, h, list, prose, showingFailure } from "./dom.js";
import { engine, errors, figures, readiness, tensors } from "./evidence.js";
import { bytes, count, figure } from "./format.js";
import { curlLine, pythonSnippet } from "./snippets.js";
import { graphButtons } from "./viewer.js";

export function result(job) {
  const report = job.report ?? job.inspection;
  const [warnings, decisions] = [report?.warnings ?? [], report?.decisions ?? []];
  const hasAModel = job.status === "succeeded" && job.report;
  const columns = (...cards) => cards.some(Boolean) && h(".columns", null, cards);
  return [
    verdict(job),
    warnings.length > 0 && h("section.card.stack.doubt", null, h("h2", null, "Warnings"), list(warnings.map(prose))),
    !hasAModel && rerun(job, true),
    columns(tensors("Inputs", report?.inputs), tensors("Outputs", report?.outputs)),
    decisions.length > 0 && card("Decisions taken", list(decisions.map(prose))),
    job.report && [columns(errors(job.report), figures(job)), engine(job.report), readiness(job.report)],
    card(hasAModel ? "Use it" : "Repeat it",
      hasAModel && codeBlock("Run this model", pythonSnippet(job, mainArtifact(job))),
      codeBlock("Repeat this job", curlLine(job))),
    hasAModel && rerun(job, false),
  ];
}

function mainArtifact({ artifacts, options, report }) {
  const names = ["model.plan", (options.target === "cpu" || (options.precision ?? "fp32") !== "fp32") && report?.reduction?.artifact, "model.onnx"];
  return names.find((name) => artifacts.some((file) => file.name === name));
}

function verdict(job) {
  const failure = h(".stack");
  const [tone, headline, ...text] = judgement(job);
  const best = job.status === "succeeded" ? mainArtifact(job) : null;
  const files = job.artifacts.toSorted((one, other) => (other.name === best) - (one.name === best));
  return h(`section.card.stack.verdict.${tone}`, null,
    h("h2", { role: "status" }, headline),
    text.map((line) => h("p", null, prose(line))),
    choices(job, failure),
    h(".row", null, files.map((file) => download(job, file, file.name === best, failure))),
    graphButtons(job, failure), failure);
}

function judgement({ status, error, report }) {
  if (status === "cancelled") return ["", "Cancelled"];
  if (error) return [error.code === "needs_options" ? "doubt" : "bad", HEADLINES[error.code] ?? "It failed", error.message, error.hint];
  if (!report) return ["", "Inspected", "Convert it with the form below."];
  const { verdict: passed, reason, trials, batch_sizes: batches, outputs, inputs } = report.validation;
  if (passed !== "passed") return ["doubt", "Converted, but not checked", reason];
  const largest = Math.max(...outputs.map((output) => output.max_abs_error ?? 0));
  const where = `${inputs === "samples" ? "your samples" : "generated inputs"}${batches.length ? ` at batch ${new Intl.ListFormat("en-GB").format(batches.map(String))}` : ""}`;
  return ["good", "✓ It matches the original", `In ${count(trials, "trial")} on ${where}, the largest difference of model.onnx was ${figure(largest)}.`];
}

const HEADLINES = {
  unrecognized_model: "No model was found", corrupt_model: "A file is damaged", missing_files: "Part of the model is missing",
  needs_options: "It needs your decision", invalid_options: "The options do not fit", unsupported_op: "An operator cannot be converted",
  unsafe_model: "It would run uploaded code", validation_failed: "The result was not shown to be right",
  tensorrt_unavailable: "No worker can build the engine", engine_build_failed: "The engine could not be built",
  limit_exceeded: "It went past a limit",
};

async function again(job, options) {
  const next = await api.json(`${api.jobPath(job.id)}/rerun`, { method: "POST", body: options });
  location.hash = `#/jobs/${next.id}`;
}

function choices(job, failure) {
  const suggested = (job.error ?? job.inspection?.obstacle)?.details.suggested_options ?? [];
  const isNew = ([key, value]) => JSON.stringify(job.options?.[key]) !== JSON.stringify(value);
  const said = (options) => Object.entries(options).filter(isNew).map(([key, value]) => `${key}: ${typeof value === "string" ? value : JSON.stringify(value)}`);
  return suggested.length > 0 && h(".row", { role: "group", "aria-label": "Convert it with" }, suggested.map((options) =>
    h("button.primary", { onclick: showingFailure(failure, () => again(job, JSON.stringify({ ...job.options, ...options }))) }, said(options).join(", "))));
}

function download(job, file, isMain, failure) {
  const check = file.name === job.report?.reduction?.artifact ? job.report.reduction.validation : job.report?.validation;
  const isDoubtful = job.error && file.name.endsWith(".onnx") && check?.verdict !== "passed";
  const name = isDoubtful ? file.name.replace(".onnx", ".unverified.onnx") : file.name;
  const link = h(isMain ? "a.button.primary" : "a.button", { href: file.url, download: name }, name, h("small", null, bytes(file.size)));
  if (api.hasKey() || isDoubtful) {
    link.onclick = showingFailure(failure, async () => {
      const href = URL.createObjectURL(await api.blob(file.url));
      h("a", { href, download: name }).click();
      setTimeout(() => URL.revokeObjectURL(href), 60_000);
    });
  }
  return link;
}

function rerun(job, open) {
  const failure = h(".stack");
  const text = h("textarea", { rows: 5, spellcheck: false, value: JSON.stringify(job.options, null, 2) });
  return h("details.card", { open }, h("summary", null, "Run again with other options"),
    h("form.stack", { onsubmit: showingFailure(failure, () => again(job, text.value)) },
      h("label", null, "Options, as JSON. The files need no second upload.", text), h(".row", null, h("button", null, "Run again")), failure));
}
