// Say when the service has gone away, and notice when it is back.

import { part, pause } from "./dom.js";

const RETRY_MILLISECONDS = 1000;
const CHECK_MILLISECONDS = 5000;
/** @type {Promise<void> | null} */
let waiting = null;

export const unreachable = () => ({ message: "The service cannot be reached.", hint: "Try again once it is back." });

const answers = () => fetch("healthz", { cache: "no-store", signal: AbortSignal.timeout(CHECK_MILLISECONDS) }).then((answer) => answer.ok, () => false);

/** Show the notice until the service answers again. */
export function untilItIsBack() {
  return (waiting ??= (async () => {
    part("away").hidden = false;
    do await pause(RETRY_MILLISECONDS);
    while (!(await answers()));
    part("away").hidden = true;
    waiting = null;
  })());
}

export async function watchConnection() {
  for (;;) {
    await pause(CHECK_MILLISECONDS);
    if (!document.hidden && !(await answers())) await untilItIsBack();
  }
}
