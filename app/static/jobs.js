import * as api from "./api.js";
import { fill, h, showingFailure } from "./dom.js";
import { badge, isUnfinished, moment, title } from "./format.js";

const PAGE = 30;
const REFRESH_MILLISECONDS = 2000;

export async function showJobs(main, signal) {
  const place = h("section.card.stack");
  fill(main, h("h1", null, "Jobs"), place);
  await jobList(PAGE, signal, (jobs) => fill(place, jobs ?? h("p.muted", null, "There are none yet.")));
}

/** Calls `show` with the list, or with null if it is empty, whenever it changes. */
export async function jobList(size, signal, show) {
  const failure = h(".stack");
  let [pages, shown] = [1, null];

  async function refresh() {
    const jobs = [];
    let cursor = null;
    for (let page = 0; page < pages && (cursor || !page); page++) {
      const answer = await api.json(`v1/jobs?limit=${size}${cursor ? `&cursor=${cursor}` : ""}`, { signal });
      jobs.push(...answer.items);
      cursor = answer.next_cursor;
    }
    const state = jobs.map((job) => job.id + job.status).join();
    if (state === shown) return;  // Drawing it again would take the keyboard's focus away.
    shown = state;
    const older = cursor && h(".row", null, h("button", { onclick: showingFailure(failure, () => refresh(pages++)) }, "Show older jobs"));
    show(jobs.length ? [h("ul.jobs", null, jobs.map((job) => row(job, failure, refresh))), failure, older] : null);
  }

  await refresh();
  while (!signal.aborted) {
    await api.pause(REFRESH_MILLISECONDS);
    if (!document.hidden && /queued|running/.test(shown)) await refresh().catch(() => {});
  }
}

function row(job, failure, refresh) {
  return h("li", null,
    h("a", { href: `#/jobs/${job.id}` }, title(job)),
    h(".row.facts", null, h("span.muted.small", null, moment(job.created_at)), badge(job), endButton(job, failure, refresh)));
}

/** Cancels a job that is under way, and deletes one that has ended. */
export function endButton(job, failure, afterwards) {
  const verb = isUnfinished(job) ? "Cancel" : "Delete";
  const onclick = showingFailure(failure, async () => {
    if (isUnfinished(job)) await api.request(`${api.jobPath(job.id)}/cancel`, { method: "POST" });
    else if (confirm(`Delete ${title(job)} and its results?`)) await api.request(api.jobPath(job.id), { method: "DELETE" });
    else return;
    await afterwards();
  });
  return h("button.quiet", { onclick, "aria-label": `${verb} ${title(job)}` }, verb);
}
