// Error against another figure, with a point for each model.

import { h } from "./dom.js";
import { figure } from "./format.js";

const [WIDTH, HEIGHT, LEFT, TOP, BOTTOM] = [340, 170, 52, 24, 140];
const LEAST_ERROR = 1e-8;  // A logarithmic axis has no place for 0.

/** @param {string} tag @param {Record<string, string | number>} attributes @param {...(Node | string)} children */
function svg(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, String(value));
  element.append(...children);
  return element;
}

/** @param {string} against @param {{name: string, x: number, y: number}[]} points @param {(x: number) => string} written */
export function scatter(against, points, written) {
  if (points.length < 2) return null;
  const powers = points.map(({ y }) => Math.log10(Math.max(y, LEAST_ERROR)));
  const [low, most] = [Math.floor(Math.min(...powers)), Math.max(...points.map(({ x }) => x))];
  const high = Math.max(Math.ceil(Math.max(...powers)), low + 1);
  const across = (/** @type {number} */ x) => LEFT + (WIDTH - LEFT - 10) * x / most;
  const up = (/** @type {number} */ power) => BOTTOM - (BOTTOM - TOP) * (power - low) / (high - low);
  const said = points.map(({ name, x, y }) => `${name}: ${written(x)}, error ${figure(y)}`);
  return h(".plot", null, h("h3", null, `Largest error against ${against}`),
    svg("svg", { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, role: "img", "aria-label": `Error against ${against}. ${said.join(". ")}.` },
      svg("path", { d: `M${LEFT} ${TOP}V${BOTTOM}H${WIDTH}` }),
      ...[low, high].map((power) => svg("text", { x: LEFT - 8, y: up(power) + 4, "text-anchor": "end" }, figure(10 ** power))),
      svg("text", { x: LEFT, y: BOTTOM + 18 }, "0"),
      svg("text", { x: WIDTH, y: BOTTOM + 18, "text-anchor": "end" }, written(most)),
      ...points.flatMap(({ name, x }, at) => {
        const [cx, cy, isRight] = [across(x), up(powers[at]), x > most / 2];
        return [svg("circle", { cx, cy, r: 5 }, svg("title", {}, said[at])),
          svg("text", { x: cx + (isRight ? -8 : 8), y: cy - 7, class: "name", "text-anchor": isRight ? "end" : "start" }, name)];
      })));
}
