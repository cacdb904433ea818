// Show what went wrong.

import { prose } from "./advice.js";
import { fill, h } from "./dom.js";

/** @param {unknown} error A problem document, or any other error. */
export function problem(error) {
  const { message, hint } = /** @type {Problem} */ (error);
  return h(".card.stack.bad", { role: "alert" }, h("p", null, prose(message)), hint && h("p", null, prose(hint)));
}

/**
 * A handler whose failure is shown in `place`. It does nothing while it is still at work, as on a double click.
 * @template {Event} Kind
 * @param {Element} place @param {(event: Kind) => unknown} action
 */
export function showingFailure(place, action) {
  let isBusy = false;
  return async (/** @type {Kind} */ event) => {
    event.preventDefault();
    if (isBusy || (event instanceof MouseEvent && event.detail > 1)) return;
    isBusy = true;
    fill(place);
    try {
      await action(event);
    } catch (error) {
      if (error instanceof DOMException && error.name === "AbortError") return;
      fill(place, problem(error));
      place.scrollIntoView({ block: "nearest" });
    } finally {
      isBusy = false;
    }
  };
}
