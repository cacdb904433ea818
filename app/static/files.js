// Files that were chosen or dropped, each with its path.

import { h } from "./dom.js";

const SAMPLE = /\.(jpe?g|jfif|png|bmp|gif|webp|tiff?|ppm|pgm|avif|wav|csv|tsv|np[yz])$/i;
const LEFT_BY_A_SYSTEM = /(^|\/)(\.git\/|\.DS_Store$|Thumbs\.db$)/;

/**
 * A button that opens a file picker.
 * @param {string} label @param {Record<string, unknown>} settings The input's. @param {(event: Event) => unknown} onchange
 */
export function picker(label, settings, onchange, look = "") {
  const input = h("input", { type: "file", hidden: true, "aria-label": label, ...settings, onchange });
  return [h(`button.${look}`, { type: "button", onclick: () => input.click() }, label), input];
}

/** The files of a picker's or a drop's event. @param {Event} event @returns {Promise<Named[]>} */
export async function filesOf(event) {
  const found = event instanceof DragEvent && event.dataTransfer
    ? await dropped(event.dataTransfer) : picked(/** @type {HTMLInputElement} */ (event.target));
  const files = found.filter(([name]) => !LEFT_BY_A_SYSTEM.test(name));
  if (!files.length) throw { message: "There is no file in that.", hint: "Choose files, or a folder that has some." };
  return files;
}

/**
 * Tell samples from a model's files. What lies in a model's folder is the model's, and so is text beside a model,
 * which may be its vocabulary.
 * @param {Named[]} files
 */
export function sorted(files) {
  const top = (/** @type {string} */ name) => name.split("/")[0];
  const hasAModel = files.some(([name]) => !SAMPLE.test(name) && !/\.txt$/i.test(name));
  const ofTheModel = new Set(["assets", ...files.filter(([name]) => !SAMPLE.test(name)).map(([name]) => top(name))]);
  const isASample = (/** @type {Named} */ [name]) => !hasAModel || !ofTheModel.has(top(name));
  return { files: files.filter((file) => !isASample(file)), samples: files.filter(isASample) };
}

/** @param {HTMLInputElement} input @returns {Named[]} */
function picked(input) {
  const files = [...input.files ?? []];
  input.value = "";  // Otherwise choosing the same file again would do nothing.
  return files.map((file) => [file.webkitRelativePath || file.name, file]);
}

/** @param {DataTransfer} transfer @returns {Promise<Named[]>} */
async function dropped(transfer) {
  const entries = [...transfer.items].flatMap((item) => item.webkitGetAsEntry() ?? []);
  if (!entries.length) return [...transfer.files].map((file) => [file.name, file]);
  return (await Promise.all(entries.map(filesIn))).flat();
}

/** @param {FileSystemEntry} entry @returns {Promise<Named[]>} */
async function filesIn(entry) {
  if (entry.isFile) {
    return [[entry.fullPath.slice(1), await new Promise((...ends) => /** @type {FileSystemFileEntry} */ (entry).file(...ends))]];
  }
  const [reader, files] = [/** @type {FileSystemDirectoryEntry} */ (entry).createReader(), /** @type {Named[]} */ ([])];
  for (let some; (some = await new Promise((...ends) => reader.readEntries(...ends))).length;) {
    files.push(...(await Promise.all(some.map(filesIn))).flat());
  }
  return files;
}
