// Convert a job's upload again: with a failure's cure, or with other options, files and samples.

import { remedies } from "./advice.js";
import * as api from "./api.js";
import { fill, h } from "./dom.js";
import { showingFailure } from "./failures.js";
import { leavesOf, optionsOf } from "./fields.js";
import { filesOf, picker } from "./files.js";
import { count } from "./format.js";
import { optionsForm, whyOff } from "./options.js";
import { send } from "./sending.js";

const MOST_BUTTONS = 12;

/** @param {Job} job */
const pathOf = (job, keepsSamples = true) => `${api.jobPath(job.id)}/rerun?keep_samples=${keepsSamples}`;

/** A button for each thing that a failure's advice asks for. @param {Job} job @param {Capabilities} can @param {Element} failure */
export function cures(job, can, failure) {
  const error = job.error ?? job.inspection?.obstacle;
  if (!error) return null;
  const adding = (/** @type {"files" | "samples"} */ kind) => showingFailure(failure, async (event) => send(pathOf(job), job.options, { [kind]: await filesOf(event) }));
  const possible = remedies(error, job.options).filter(([, leaves]) => !leaves.some(([path, value]) => whyOff(can, path, value)));
  const buttons = [
    ...possible.slice(0, MOST_BUTTONS).map(([words, leaves]) => h("button.primary",
      { onclick: showingFailure(failure, () => send(pathOf(job), optionsOf([...leavesOf(job.options), ...leaves]), {})) }, words)),
    ...(error.code === "missing_files" ? picker("Add the missing files", { multiple: true }, adding("files"), "primary") : []),
    ...(error.hint.includes("`samples`") ? picker("Add samples and run again", { multiple: true }, adding("samples"), "primary") : []),
  ];
  return buttons.length > 0 && h(".row", { role: "group", "aria-label": "Convert it with" }, buttons);
}

/** @param {Job} job @param {Capabilities} can @param {boolean} open */
export function rerunForm(job, can, open) {
  const [failure, added, options] = [h(".stack"), h("span.muted"), optionsForm(can, job.options)];
  /** @type {{files: Named[], samples: Named[]}} */
  const parts = { files: [], samples: [] };
  const adding = (/** @type {"files" | "samples"} */ kind) => showingFailure(failure, async (event) => {
    parts[kind].push(...await filesOf(event));
    fill(added, `${count(parts.files.length, "file")} and ${count(parts.samples.length, "sample")} will be added.`);
  });
  const keep = h("input", { type: "checkbox", checked: true });
  return h("details.card", { open }, h("summary", null, "Run again with other options or files"),
    h("form.stack", { onsubmit: showingFailure(failure, () => send(pathOf(job, keep.checked), options.read(), parts)) },
      h("p.muted.small", null, `It has ${count(job.file_count, "file")} and ${count(job.sample_count, "sample")}, which need no second upload.`),
      h(".row", null, picker("Add files", { multiple: true }, adding("files")), picker("Add samples", { multiple: true }, adding("samples")), added),
      job.has_samples && h("label.tick", null, keep, "Keep the earlier samples"),
      options.element, h(".row", null, h("button.primary", null, "Run again")), failure));
}
