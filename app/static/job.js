// The view of one job: its progress while it is under way, and then its result.

import * as api from "./api.js";
import { card, codeBlock, fill, h } from "./dom.js";
import { badge, isUnfinished, labelsOf, moment } from "./format.js";
import { endButton } from "./job_list.js";
import { hasKey } from "./key.js";
import { result } from "./result.js";
import { curlLine } from "./snippets.js";

/** @type {Record<string, string>} */
const STAGES = {
  recognise: "Recognise", load: "Load", export: "Export", optimise: "Optimise", validate: "Validate",
  reduce: "Reduce", profile: "Profile", build: "Build", verify: "Verify",
};

/** @param {HTMLElement} main @param {string} id @param {AbortSignal} signal */
export async function showJob(main, id, signal) {
  /** @returns {Promise<Job>} */
  const current = () => api.json(api.jobPath(id), { signal });
  let job = await current();
  if (isUnfinished(job)) {
    await follow(main, job, current, signal);
    job = await current();
  }
  const can = await api.capabilities(signal);
  fill(main, heading(job, () => (location.hash = "#/jobs")), result(job, can), logOnRequest(job));
}

/** @param {Job} job @param {() => unknown} afterEnding */
function heading(job, afterEnding) {
  const failure = h(".stack");
  const seconds = job.finished_at && job.started_at && (Date.parse(job.finished_at) - Date.parse(job.started_at)) / 1000;
  const facts = [job.report?.format, job.report?.library, moment(job.created_at), job.cached ? "from the cache" : seconds && `${seconds.toFixed(1)} s`];
  // The browser's history keeps titles, and would show one key's models to the next.
  document.title = `${hasKey() ? "A job" : job.title} · ${job.status} · Modelkiln`;
  return h(".plot", null,
    h("h1", null, job.title),
    h(".row.facts", null, badge(job.status), h("span.muted.small", null, facts.filter(Boolean).join(" · ")), endButton(job, failure, afterEnding)),
    h(".row", null, labelsOf(job).map(([key, value]) => h("span.badge", null, `${key}=${value}`))),
    failure);
}

/** @param {Job} job */
function stagesOf({ is_inspection: isInspection, options: { precision = "fp32", target, tensorrt } }) {
  const isTrial = tensorrt === "check" || tensorrt?.check;
  /** @type {Record<string, unknown>} */
  const further = { reduce: precision !== "fp32" || target === "cpu", profile: tensorrt, build: tensorrt, verify: tensorrt && !isTrial };
  return Object.keys(STAGES).slice(0, isInspection ? 2 : undefined).filter((stage) => !(stage in further) || further[stage]);
}

/** @param {HTMLElement} main @param {Job} job @param {() => Promise<Job>} current @param {AbortSignal} signal */
async function follow(main, job, current, signal) {
  const [head, stages, status] = [h("div"), h("ol.stages"), h("p", { role: "status" })];
  const [bar, log] = [h("progress", { hidden: true, "aria-label": "Build" }), h("pre", { tabIndex: 0, hidden: true, "aria-label": "Log" })];
  const showStage = (/** @type {string} */ now) => {
    const order = Object.keys(STAGES);
    fill(stages, stagesOf(job).map((stage) => h(order.indexOf(stage) < order.indexOf(now) ? "li.done" : "li",
      stage === now ? { "aria-current": "step" } : null, STAGES[stage])));
  };
  const showStatus = (/** @type {Job} */ latest) => {
    if (head.dataset.status !== latest.status) fill(head, heading(latest, () => {}));
    head.dataset.status = latest.status;
    const waitingFor = latest.artifacts.length ? "The ONNX model is done. Waiting for a builder" : "Waiting for a worker";
    status.textContent = latest.status === "queued" ? `${waitingFor}: number ${latest.queue_position} in the queue.` : "Working…";
  };
  fill(main, head, h("section.card.stack", null, stages, status, bar, log), card("Repeat it", codeBlock("Repeat this job", curlLine(job))));
  showStage("");
  showStatus(job);

  let isAsking = false;
  const polling = setInterval(async () => {
    if (isAsking) return;
    isAsking = true;
    await current().then((latest) => isUnfinished(latest) && showStatus(latest), () => {});
    isAsking = false;
  }, 1000);
  try {
    for await (const event of api.events(job.id, signal)) {
      if (event.kind === "stage") {
        showStage(event.stage);
        Object.assign(bar, { hidden: event.progress === null, value: event.progress ?? 0 });
      } else {
        const isAtTheEnd = log.scrollTop + log.clientHeight >= log.scrollHeight - 8;
        log.hidden = false;
        log.append(`${event.line}\n`);
        if (isAtTheEnd) log.scrollTop = log.scrollHeight;
      }
    }
  } finally {
    clearInterval(polling);
  }
}

/** @param {Job} job */
function logOnRequest(job) {
  const file = job.artifacts.find(({ name }) => name === "job.log");
  if (!file) return null;
  const log = h("pre", { tabIndex: 0, "aria-label": "Log" });
  const ontoggle = async () => (log.textContent ||= await api.blob(file.url).then((content) => content.text(), (error) => error.message));
  return h("details.card", { ontoggle }, h("summary", { "data-key": "Log" }, "Log"), log);
}
