// Numbers, times and states as the page writes them.

import { h } from "./dom.js";

/** @type {Record<string, string>} */
const TONES = { succeeded: "good", passed: "good", failed: "bad", running: "doubt", not_run: "doubt" };

/** @param {number} number @param {string} noun */
export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;

/** @param {number} number */
export const figure = (number) => (number && Math.abs(number) < 1e-3 ? number.toExponential(1) : `${+number.toPrecision(3)}`);

/** @param {(number | string | null)[] | null} sizes */
export const shape = (sizes) => (sizes ? `[${sizes.map((size) => size ?? "?").join(", ")}]` : "unknown");

/** @param {string} time */
export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

/** @param {string} state A job's status, or a verdict. */
export const badge = (state) => h(`span.badge.${TONES[state] ?? ""}`, null, state === "not_run" ? "not checked" : state);

/** @param {Job} job */
export const isUnfinished = (job) => job.status === "queued" || job.status === "running";

/** @param {Job} job @returns {[string, string][]} */
export const labelsOf = (job) => Object.entries(job.options.labels ?? {});

/** @param {number} size */
export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 3);
  return `${+(size / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB"][power]}`;
}
