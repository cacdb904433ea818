// Links and EventSource cannot send a header, so with a key every request goes through fetch.

import { unreachable, untilItIsBack } from "./connection.js";
import { pause } from "./dom.js";
import { askAfterRefusal, authorization } from "./key.js";

const AWAY = [502, 503, 504];

/** @param {number} status @param {string} text @returns {Problem} */
function refusal(status, text) {
  try {
    return JSON.parse(text);
  } catch {
    return { status, message: `The service answered ${status}.` };  // A proxy's own page.
  }
}

/**
 * Throws the problem document of a refusal. A request that only reads waits for a service that is away.
 * @param {string} path @param {RequestInit} [settings]
 */
export async function request(path, settings = {}) {
  for (;;) {
    const headers = { ...authorization(), ...settings.headers };
    const answer = await fetch(path, { ...settings, headers }).catch(() => null);
    settings.signal?.throwIfAborted();
    if (answer?.ok) return answer;
    if (!settings.method && (!answer || AWAY.includes(answer.status))) await untilItIsBack();
    else if (!answer) throw unreachable();
    else if (answer.status !== 401 || !(await askAfterRefusal())) throw refusal(answer.status, await answer.text());
  }
}

/** @param {string} path @param {RequestInit} [settings] */
export async function json(path, settings = {}) {
  for (;;) {
    const answer = await request(path, settings);
    try {
      return await answer.json();
    } catch (error) {  // The service went away in the middle of its answer.
      settings.signal?.throwIfAborted();
      if (settings.method || !(error instanceof TypeError)) throw error;
    }
  }
}

/** @param {string} path */
export const blob = async (path) => (await request(`${path}?redirect=false`)).blob();

/** @param {string} id */
export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;

/** @param {AbortSignal} [signal] @returns {Promise<Capabilities>} */
export const capabilities = (signal) => json("v1/capabilities", { signal });

/**
 * Send a form that makes a job. Only XMLHttpRequest reports an upload's progress.
 * Once all of it is sent, `signal` no longer breaks it off, since the job may exist by then.
 * @param {string} path @param {FormData} form
 * @param {(done: number, total: number) => void} onProgress @param {AbortSignal} signal
 * @returns {Promise<Job>}
 */
export async function submit(path, form, onProgress, signal) {
  await capabilities(signal);  // So that a key is asked for before the files are sent.
  signal.throwIfAborted();
  const sending = new XMLHttpRequest();
  const abort = () => sending.abort();
  sending.open("POST", path);
  for (const [name, value] of Object.entries(authorization())) sending.setRequestHeader(name, value);
  signal.addEventListener("abort", abort);
  sending.upload.onprogress = (event) => onProgress(event.loaded, event.total);
  sending.upload.onload = () => signal.removeEventListener("abort", abort);
  await new Promise((resolve) => {
    sending.onloadend = resolve;
    sending.send(form);
  });
  if (sending.status === 202) return JSON.parse(sending.response);
  signal.throwIfAborted();
  throw sending.status ? refusal(sending.status, sending.response) : unreachable();
}

/**
 * A job's events up to its end. A stream that breaks is resumed.
 * @param {string} id @param {AbortSignal} signal
 * @returns {AsyncGenerator<JobEvent>}
 */
export async function* events(id, signal) {
  for (let last = "0"; ; await pause(1000)) {
    const answer = await request(`${jobPath(id)}/events`, { headers: { "Last-Event-ID": last }, signal });
    const reader = answer.body?.pipeThrough(new TextDecoderStream()).getReader();
    for (let text = "", more; (more = (await reader?.read().catch(() => null))?.value);) {
      const blocks = (text + more).split("\n\n");
      text = blocks.pop() ?? "";
      for (const block of blocks) {
        const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s)));
        if (fields.event === "end") return;
        last = fields.id ?? last;
        if (fields.event) yield { kind: fields.event, ...JSON.parse(fields.data) };
      }
    }
  }
}
