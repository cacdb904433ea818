// The one upload that is under way. It is shown above every view, and goes on while the user looks at others.

import * as api from "./api.js";
import { card, fill, h, part } from "./dom.js";
import { problem } from "./failures.js";
import { bytes, count } from "./format.js";

let isSending = false;

addEventListener("beforeunload", (event) => isSending && event.preventDefault());

/**
 * Make a job, and open it unless the user has gone to another view meanwhile.
 * @param {string} path @param {Options} options @param {{files?: Named[], samples?: Named[]}} parts
 */
export async function send(path, options, { files = [], samples = [] }) {
  if (isSending) throw { message: "Another upload is under way.", hint: "Wait for it, or cancel it above." };
  const form = new FormData();
  form.append("options", JSON.stringify(options));  // First, so that a mistake in them is refused before the files are sent.
  for (const [name, file] of files) form.append("files", file, name);
  for (const [name, file] of samples) form.append("samples", file, name);

  const [place, view, cancelling] = [part("sending"), location.hash, new AbortController()];
  const [bar, sent] = [h("progress", { "aria-label": "Upload" }), h("span.muted")];
  const cancel = h("button.quiet", { onclick: () => [cancelling.abort(), fill(place)] }, "Cancel the upload");
  const total = files.length + samples.length;
  fill(place, total > 0 && card(`Uploading ${count(total, "file")}`, bar, h(".row.apart", null, sent, cancel)));
  place.scrollIntoView({ block: "nearest" });
  isSending = true;
  try {
    const job = await api.submit(path, form, (done, all) => {
      Object.assign(bar, { max: all, value: done });
      sent.textContent = `${bytes(done)} of ${bytes(all)}`;
    }, cancelling.signal);
    fill(place);
    if (cancelling.signal.aborted) await api.request(api.jobPath(job.id), { method: "DELETE" });
    else if (location.hash === view) location.hash = `#/jobs/${job.id}`;
    else fill(place, h("p.card", null, h("a", { href: `#/jobs/${job.id}`, onclick: () => fill(place) }, job.title), " has been uploaded."));
  } catch (error) {
    fill(place, location.hash !== view && !cancelling.signal.aborted && problem(error));
    throw error;
  } finally {
    isSending = false;
  }
}
