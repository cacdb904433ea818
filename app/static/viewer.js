// Opens a graph in Netron. The page fetches the files, since Netron could not send the API key.

import * as api from "./api.js";
import { h, pause } from "./dom.js";
import { showingFailure } from "./failures.js";

/** @typedef {{name: string, url: string}} Source */

/** @param {Job} job @param {Element} failure */
export function graphButtons(job, failure) {
  const button = (/** @type {string} */ label, /** @type {Source | undefined} */ file) => file && h("button.link", { onclick: showingFailure(failure, () => view(file)) }, label);
  const buttons = [button("View the result’s graph", job.artifacts.find((file) => file.name === "model.onnx")), button("View the original’s graph", originalOf(job))];
  return buttons.some(Boolean) && h(".row.links", null, buttons);
}

/** The very file that was converted. Where Netron might draw another, there is none. @param {Job} job @returns {Source | undefined} */
function originalOf(job) {
  const findings = job.report ?? job.inspection;
  const uploaded = (/** @type {string} */ name) => ({ name, url: `${api.jobPath(job.id)}/files/${name.split("/").map(encodeURIComponent).join("/")}` });
  if (!findings?.format || (findings.library && findings.library !== "tfjs")) return undefined;  // A folder has code, and no graph.
  const [main, unpacked] = [findings.main_file, job.artifacts.find((file) => file.name === "original_graph.pb")];
  if (main && unpacked) return { name: main, url: unpacked.url };
  if (main && (job.files.includes(main) || job.file_count > job.files.length)) return uploaded(main);
  return job.file_count === 1 && !findings.unused_files.length ? uploaded(job.files[0]) : undefined;
}

/** Netron knows a TensorFlow graph in text form only by its ending, and without comments before it. @param {Source} source */
async function fileOf({ name, url }) {
  const content = await api.blob(url);
  const head = /^(?:\s|#.*\n)*(?=(node|saved_model_schema_version|meta_info_def)\b\s*[:{])/.exec(await content.slice(0, 4096).text());
  if (!head) return new File([content], name.split("/").pop() ?? name);
  return new File([(await content.text()).slice(head[0].length)], head[1].startsWith("saved") ? "saved_model.pbtxt" : "graph.pbtxt");
}

/** @param {Source} source */
async function view(source) {
  const content = new DataTransfer();
  content.items.add(await fileOf(source));
  const frame = h("iframe", { src: "netron/index.html", title: `The graph of ${source.name}` });
  const dialog = h("dialog.viewer", { "aria-label": frame.title },
    h(".row.apart", null, h("h2", null, source.name), h("button", { onclick: () => dialog.close() }, "Close")), frame);
  // It has an entry in the history, so that Back closes it and stays on the job.
  const listening = new AbortController();
  history.pushState({ isViewing: true }, "");
  addEventListener("popstate", () => dialog.close(), { signal: listening.signal });
  dialog.onclose = () => {
    listening.abort();
    dialog.remove();
    if (history.state?.isViewing) history.back();
  };
  frame.onload = () => frame.contentWindow?.addEventListener("keydown", (event) => event.key === "Escape" && dialog.close(), true);
  document.body.append(dialog);
  dialog.showModal();

  // Netron's file picker gets its list of endings at the moment that it starts to listen.
  const find = () => /** @type {HTMLInputElement | null | undefined} */ (frame.contentDocument?.querySelector("#open-file-dialog[accept*=onnx]"));
  while (dialog.open && !find()) await pause(50);
  const picker = dialog.open && find();
  if (!picker) return;
  picker.files = content.files;
  picker.dispatchEvent(new Event("change"));
}
