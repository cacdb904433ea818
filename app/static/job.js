import * as api from "./api.js";
import { card, codeBlock, fill, h } from "./dom.js";
import { badge, isUnfinished, moment, title } from "./format.js";
import { endButton } from "./jobs.js";
import { result } from "./result.js";
import { curlLine } from "./snippets.js";

const STAGES = {
  recognise: "Recognise", load: "Load", export: "Export", optimise: "Optimise", validate: "Validate",
  reduce: "Reduce", profile: "Profile", build: "Build", verify: "Verify",
};

export async function showJob(main, id, signal) {
  const current = () => api.json(api.jobPath(id), { signal });
  let job = await current();
  if (isUnfinished(job)) {
    await follow(main, job, current, signal);
    job = await current();
  }
  fill(main, heading(job, () => (location.hash = "#/jobs")), result(job), logOnRequest(job));
}

function heading(job, afterEnding) {
  const failure = h(".stack");
  const seconds = job.finished_at && job.started_at && (new Date(job.finished_at) - new Date(job.started_at)) / 1000;
  const facts = [job.report?.format, job.report?.library, moment(job.created_at), job.cached ? "from the cache" : seconds && `${seconds.toFixed(1)} s`];
  document.title = `${title(job)} · ${job.status} · Modelkiln`;
  return h(".plot", null,
    h("h1", null, title(job)),
    h(".row.facts", null, badge(job), h("span.muted.small", null, facts.filter(Boolean).join(" · ")), endButton(job, failure, afterEnding)),
    failure);
}

function stagesOf({ options: { precision = "fp32", tensorrt } }) {
  const isTrial = tensorrt === "check" || tensorrt?.check;
  const further = { reduce: precision !== "fp32", profile: tensorrt, build: tensorrt, verify: tensorrt && !isTrial };
  return Object.keys(STAGES).filter((stage) => !(stage in further) || further[stage]);
}

async function follow(main, job, current, signal) {
  const [head, stages, status] = [h(""), h("ol.stages"), h("p", { role: "status" })];
  const [bar, log] = [h("progress", { hidden: true, "aria-label": "Build" }), h("pre", { tabIndex: 0, hidden: true, "aria-label": "Log" })];
  const showStage = (now) => {
    const order = Object.keys(STAGES);
    fill(stages, stagesOf(job).map((stage) => h(order.indexOf(stage) < order.indexOf(now) ? "li.done" : "li",
      stage === now && { "aria-current": "step" }, STAGES[stage])));
  };
  const showStatus = (latest) => {
    if (head.dataset.status !== latest.status) fill(head, heading(latest, () => {}));
    head.dataset.status = latest.status;
    const waitingFor = latest.artifacts.length ? "The ONNX model is done. Waiting for a builder" : "Waiting for a worker";
    status.textContent = latest.status === "queued" ? `${waitingFor}: number ${latest.queue_position} in the queue.` : "Working…";
  };
  fill(main, head, h("section.card.stack", null, stages, status, bar, log), card("Repeat it", codeBlock("curl", curlLine(job))));
  showStage(null);
  showStatus(job);

  const polling = setInterval(() => current().then((latest) => isUnfinished(latest) && showStatus(latest), () => {}), 1000);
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

function logOnRequest(job) {
  const file = job.artifacts.find(({ name }) => name === "job.log");
  const log = h("pre", { tabIndex: 0, "aria-label": "Log" });
  const ontoggle = async () => (log.textContent ||= await api.blob(file.url).then((content) => content.text(), (error) => error.message));
  return file && h("details.card", { ontoggle }, h("summary", null, "Log"), log);
}
