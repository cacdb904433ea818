// The API key: ask for it, keep it, and leave nothing of an earlier one's jobs behind.

import { unreachable } from "./connection.js";
import { fill, part } from "./dom.js";

const KEY = "modelkiln.key";
const dialog = /** @type {HTMLDialogElement} */ (part("key-dialog"));
const field = /** @type {HTMLInputElement} */ (part("key-field"));
/** @type {Promise<boolean> | null} */
let asking = null;

export const hasKey = () => localStorage.getItem(KEY) !== null;

/** @returns {Record<string, string>} */
export const authorization = (key = localStorage.getItem(KEY)) => (key === null ? {} : { Authorization: `Bearer ${key}` });

/** Loading the page afresh drops every request, dialog and file that belonged to the old key. */
function startAfresh() {
  sessionStorage.clear();
  document.body.replaceChildren();
  history.replaceState(null, "", "#/");
  location.reload();
}

/** Why a key cannot be used, or null if the service takes it. @param {string} key */
async function faultOf(key) {
  if (!key) return "Type or paste the key.";
  if (/[^ -~]/.test(key)) return "That has characters which no key has. Copy it again, without quotation marks.";
  const answer = await fetch("v1/capabilities", { headers: authorization(key) }).catch(() => null);
  if (answer?.status === 401) return "That key is not known here. Check it with the service’s operator.";
  return answer?.ok ? null : unreachable().message;
}

/** Resolves to whether a key was given. Requests that are refused together share one question. @param {string} note */
function ask(note) {
  return (asking ??= new Promise((resolve) => {
    fill(part("key-note"), note);
    fill(part("key-fault"));
    dialog.returnValue = field.value = "";
    part("key-form").onsubmit = async (event) => {
      event.preventDefault();
      const [key, hadOne] = [field.value.trim().replace(/^Bearer\s+/i, ""), hasKey()];
      const fault = await faultOf(key);
      if (fault) return fill(part("key-fault"), fault);
      localStorage.setItem(KEY, key);
      part("key-buttons").hidden = false;
      return hadOne ? startAfresh() : dialog.close("given");
    };
    dialog.onclose = () => {
      field.value = "";
      asking = null;
      resolve(Boolean(dialog.returnValue));
    };
    dialog.showModal();
  }));
}

export function askAfterRefusal() {
  if (!hasKey()) return ask("It is kept in this browser.");
  fill(part("main"));
  return ask("The key that this browser has kept is no longer known here.");
}

export function watchKey() {
  part("key-buttons").hidden = !hasKey();
  part("change-key").onclick = () => ask("A key sees only its own jobs.");
  part("key-cancel").onclick = () => dialog.close();
  part("forget-key").onclick = () => {
    localStorage.removeItem(KEY);
    startAfresh();
  };
  addEventListener("storage", (event) => [KEY, null].includes(event.key) && startAfresh());  // In another tab.
  // Back may bring the page out of the browser's memory, as it was under an earlier key.
  addEventListener("pagehide", (event) => event.persisted && fill(part("main")));
  addEventListener("pageshow", (event) => event.persisted && location.reload());
}
