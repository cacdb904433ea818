// Links and EventSource cannot send a header, so with a key every request goes through fetch.

const KEY = "modelkiln.key";
const forgetKey = document.getElementById("forget-key");
let asking = null;

export const hasKey = () => localStorage.getItem(KEY) !== null;
const authorization = () => (hasKey() ? { Authorization: `Bearer ${localStorage.getItem(KEY)}` } : {});
const unreachable = () => ({ message: "The service cannot be reached.", hint: "Check that it is running, then try again." });

forgetKey.hidden = !hasKey();
forgetKey.onclick = () => {
  localStorage.removeItem(KEY);
  location.reload();
};

/** Resolves to whether a key was given. Requests that are refused together share one question. */
function askForKey() {
  const dialog = document.getElementById("key-dialog");
  const field = dialog.querySelector("input");
  return (asking ??= new Promise((resolve) => {
    document.getElementById("key-note").textContent = hasKey() ? "That key is not known here." : "It is kept in this browser.";
    dialog.returnValue = field.value = "";
    dialog.onclose = () => {
      if (dialog.returnValue) localStorage.setItem(KEY, field.value.trim());
      forgetKey.hidden = !hasKey();
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  }));
}

function refusal(status, text) {
  try {
    return JSON.parse(text);
  } catch {
    return { message: `The service answered ${status}.` };  // A proxy's own page.
  }
}

/** Throws the problem document of a refusal. */
export async function request(path, { headers, ...settings } = {}) {
  for (;;) {
    const answer = await fetch(path, { ...settings, headers: { ...authorization(), ...headers } }).catch((error) => {
      throw error.name === "AbortError" ? error : unreachable();
    });
    if (answer.ok) return answer;
    if (answer.status !== 401 || !(await askForKey())) throw refusal(answer.status, await answer.text());
  }
}

export const json = async (path, settings) => (await request(path, settings)).json();
export const blob = async (path) => (await request(`${path}?redirect=false`)).blob();
export const jobPath = (id) => `v1/jobs/${encodeURIComponent(id)}`;

/** Only XMLHttpRequest reports an upload's progress. */
export async function submit(form, onProgress, signal) {
  await request("v1/capabilities");  // So that a key is asked for before the files are sent.
  const sending = new XMLHttpRequest();
  sending.open("POST", "v1/jobs");
  for (const header of Object.entries(authorization())) sending.setRequestHeader(...header);
  sending.upload.onprogress = (event) => onProgress(event.loaded, event.total);
  signal.addEventListener("abort", () => sending.abort());
  await new Promise((resolve) => {
    sending.onloadend = resolve;
    sending.send(form);
  });
  signal.throwIfAborted();
  if (sending.status !== 202) throw sending.status ? refusal(sending.status, sending.response) : unreachable();
  return JSON.parse(sending.response);
}

/** A job's events up to its end. A stream that breaks is resumed. */
export async function* events(id, signal) {
  for (let last = "0"; !signal.aborted; await pause(1000)) {
    try {
      const answer = await request(`${jobPath(id)}/events`, { headers: { "Last-Event-ID": last }, signal });
      const reader = answer.body.pipeThrough(new TextDecoderStream()).getReader();
      for (let text = "", part; !(part = await reader.read()).done;) {
        const blocks = (text + part.value).split("\n\n");
        text = blocks.pop();
        for (const block of blocks) {
          const fields = Object.fromEntries(block.split("\n").map((line) => line.split(/: (.*)/s)));
          if (fields.event === "end") return;
          last = fields.id ?? last;
          if (fields.event) yield { kind: fields.event, ...JSON.parse(fields.data) };
        }
      }
    } catch (error) {
      if (error.status < 500) throw error;
    }
  }
}

export const pause = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
