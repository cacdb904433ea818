import { h } from "./dom.js";

const TONES = { succeeded: "good", failed: "bad", running: "doubt" };

export const count = (number, noun) => `${number.toLocaleString()} ${noun}${number === 1 ? "" : "s"}`;
export const figure = (number) => (number && Math.abs(number) < 1e-3 ? number.toExponential(1) : `${+number.toPrecision(3)}`);
export const shape = (sizes) => (sizes ? `[${sizes.map((size) => size ?? "?").join(", ")}]` : "unknown");
export const moment = (time) => new Date(time).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
export const badge = (job) => h(`span.badge.${TONES[job.status] ?? ""}`, null, job.status);
export const isUnfinished = (job) => job.status === "queued" || job.status === "running";

export function bytes(size) {
  const power = Math.min(Math.floor(Math.log10(size || 1) / 3), 3);
  return `${+(size / 1000 ** power).toPrecision(3)} ${["B", "kB", "MB", "GB"][power]}`;
}

export function title({ files }) {
  const folders = new Set(files.map((name) => name.split("/")[0]));
  if (files.length === 1) return files[0];
  return folders.size === 1 ? `${[...folders][0]}/` : `${files[0]} and ${count(files.length - 1, "other file")}`;
}
