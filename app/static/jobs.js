// The view of all jobs, with its search. The service does the searching.

import { fill, h } from "./dom.js";
import { showingFailure } from "./failures.js";
import { jobList } from "./job_list.js";

const PAGE = 30;
const STATUSES = ["queued", "running", "succeeded", "failed", "cancelled"];
const REMEMBERED = "modelkiln.search";  // Not in the address, since the history outlasts a key.

/** @param {HTMLElement} main @param {AbortSignal} signal */
export async function showJobs(main, signal) {
  const last = JSON.parse(sessionStorage.getItem(REMEMBERED) ?? "{}");
  const words = h("input", { type: "search", maxLength: 200, value: last.search ?? "", placeholder: "resnet team=vision" });
  const status = h("select", null, h("option", { value: "" }, "Any"), STATUSES.map((each) => h("option", { selected: each === last.status }, each)));
  const [none, failure] = [h("p.muted", { role: "status" }), h(".stack")];
  const jobs = jobList(PAGE, signal,
    (isEmpty) => fill(none, isEmpty && (words.value || status.value ? "No job matches." : "There are none yet.")),
    (label) => {
      words.value = label.slice(0, words.maxLength);
      words.dispatchEvent(new Event("input", { bubbles: true }));
    });
  const narrow = () => {
    const query = { search: words.value, ...(status.value ? { status: status.value } : {}) };
    sessionStorage.setItem(REMEMBERED, JSON.stringify(query));
    return jobs.narrow(query);
  };
  const search = (/** @type {Event} */ event) => showingFailure(failure, narrow)(event);
  fill(main, h("h1", null, "Jobs"), h("section.card.stack", null,
    h("form.fields", { role: "search", oninput: search, onsubmit: search }, h("label", null, "File name or label", words), h("label", null, "Status", status)),
    failure, none, jobs.element));
  await narrow();
  await jobs.follow();
}
