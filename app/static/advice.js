// The service words its advice for programs, with options as JSON. This puts it in the page's own terms.

import { code } from "./dom.js";
import { FIELDS, described, leavesOf } from "./fields.js";

const JSON_OBJECT = /\{"(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}/g;
/** @type {Record<string, string>} */
const PARTS = { samples: "samples", preprocess: "“Preparing samples”" };

/** The options that a piece of JSON in a sentence sets, if it is whole. @param {string} text */
function leavesIn(text) {
  try {
    return leavesOf(JSON.parse(text.replaceAll("…", ""))).map(([path, value]) => (
      /** @type {[string, unknown]} */ ([FIELDS.find((field) => field.path === `preprocess.${path}`)?.path ?? path, value])));
  } catch {
    return [];
  }
}

/** A sentence of the service's. It marks options and commands with backticks. @param {string} text */
export function prose(text) {
  const plain = text.replaceAll(/\b([Ss])end(?= \{)/g, (_, first) => (first === "S" ? "Choose" : "choose"))
    .replaceAll(JSON_OBJECT, (json) => (leavesIn(json).length ? `“${described(leavesIn(json)).replace(/: $/, "")}”` : "them under “Options”"));
  return plain.split("`").map((piece, index) => {
    const field = FIELDS.find(({ path }) => path === piece || path === `preprocess.${piece}`);
    return index % 2 ? PARTS[piece] ?? (field ? `“${field.label}”` : code(piece)) : piece;
  });
}

/**
 * The changes of options that a failure leads to: those that the service has tried, and those of its hint that are
 * whole answers and not examples to fill in.
 * @param {Failure} failure @param {Options} own The job's options.
 */
export function remedies({ hint, details }, own) {
  const had = new Map(leavesOf(own).map(([path, value]) => [path, JSON.stringify(value)]));
  const isAnAnswer = (/** @type {[string, unknown]} */ [path, value]) => typeof value === "boolean"
    || FIELDS.some((field) => field.path === path && (field.choices || /\.(scale|mean|std)$/.test(path)));
  const tried = /** @type {Options[]} */ (details?.suggested_options ?? []).map(leavesOf);
  const hinted = (hint.match(JSON_OBJECT) ?? []).map(leavesIn).filter((leaves) => leaves.every(isAnAnswer));
  const changes = [...tried, ...hinted].map((leaves) => leaves.filter(([path, value]) => had.get(path) !== JSON.stringify(value)));
  return [...new Map(changes.filter((leaves) => leaves.length).map((leaves) => [described(leaves), leaves]))];
}
