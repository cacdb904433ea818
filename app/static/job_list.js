// A list of jobs that keeps itself up to date.

import * as api from "./api.js";
import { fill, h, pause } from "./dom.js";
import { showingFailure } from "./failures.js";
import { badge, isUnfinished, labelsOf, moment } from "./format.js";

const REFRESH_MILLISECONDS = 2000;

/**
 * @param {number} size How many jobs come at a time. @param {AbortSignal} signal
 * @param {(isEmpty: boolean) => void} onChange @param {(label: string) => void} [onLabel] For a click on a label.
 */
export function jobList(size, signal, onChange, onLabel) {
  const [element, failure] = [h(".stack", { tabIndex: -1 }), h(".stack")];
  let [pages, latest, shown, filter] = [1, 0, "", {}];

  async function refresh() {
    const [own, jobs] = [++latest, /** @type {Job[]} */ ([])];
    /** @type {string | null} */
    let cursor = null;
    for (let page = 0; page < pages && (cursor || !page); page++) {
      const query = new URLSearchParams({ ...filter, limit: `${size}`, brief: "true", ...(cursor ? { cursor } : {}) });
      /** @type {Schemas["JobPage"]} */
      const answer = await api.json(`v1/jobs?${query}`, { signal });
      jobs.push(...answer.items);
      cursor = answer.next_cursor;
    }
    const state = JSON.stringify([cursor, jobs.map((job) => [job.id, job.title, job.status, job.stage])]);
    if (own !== latest || state === shown) return;  // A slow answer must not replace that to a later search.
    shown = state;
    const older = showingFailure(failure, () => (pages++, refresh()));
    fill(element, jobs.length > 0 && h("ul.jobs", null, jobs.map(row)), failure,
      cursor && h(".row", null, h("button", { onclick: older }, "Show older jobs")));
    onChange(!jobs.length);
  }

  /** @param {Job} job */
  function row(job) {
    const labels = labelsOf(job).map(([key, value]) => `${key}=${value}`).map((label) => (onLabel
      ? h("button.badge", { onclick: () => onLabel(label), "data-key": `${job.id} ${label}` }, label) : h("span.badge", null, label)));
    const facts = [job.is_inspection && "inspection", job.options.precision, job.stage, moment(job.created_at)];
    return h("li", null,
      h(".row.names", null, h("a", { href: `#/jobs/${job.id}`, "data-key": job.id }, job.title), labels),
      h(".row.facts", null, h("span.muted.small", null, facts.filter(Boolean).join(" · ")), badge(job.status), endButton(job, failure, refresh)));
  }

  return {
    element,
    /** @param {Record<string, string>} query */
    narrow: (query) => ([filter, pages, shown] = [query, 1, ""], refresh()),
    async follow() {
      for (await refresh(); !signal.aborted;) {
        await pause(REFRESH_MILLISECONDS);
        if (!document.hidden) await refresh();
      }
    },
  };
}

/** Cancels a job that is under way, and deletes one that has ended. @param {Job} job @param {Element} failure @param {() => unknown} afterwards */
export function endButton(job, failure, afterwards) {
  const verb = isUnfinished(job) ? "Cancel" : "Delete";
  const onclick = showingFailure(failure, async () => {
    if (!isUnfinished(job) && !confirm(`Delete ${job.title} and its results?`)) return;
    const [path, method] = isUnfinished(job) ? [`${api.jobPath(job.id)}/cancel`, "POST"] : [api.jobPath(job.id), "DELETE"];
    await api.request(path, { method }).catch((error) => {
      if (![404, 409].includes(error.status)) throw error;  // It has just ended, or somebody else has deleted it.
    });
    await afterwards();
  });
  return h("button.quiet", { onclick, "aria-label": `${verb} ${job.title}`, "data-key": `end ${job.id}` }, verb);
}
