// Opens a graph in Netron. The page fetches the files, since Netron could not send the API key.

import * as api from "./api.js";
import { h, showingFailure } from "./dom.js";

const GRAPH_FILE = /\.(pb|pbtxt|meta|h5|hdf5|keras|tflite|onnx|pt|pt2|pth|pdmodel|json|zip|tar|gz|tgz)$/i;

export function graphButtons(job, failure) {
  const artifact = (name) => job.artifacts.find((file) => file.name === name);
  const button = (label, file) => file && h("button.link", { onclick: showingFailure(failure, () => view(file)) }, label);
  // The report's sources tell the model from what was uploaded beside it.
  const names = [...job.files.filter((name) => name in (job.report?.provenance?.sources ?? {})), ...job.files];
  const name = job.report?.format && (names.find((each) => GRAPH_FILE.test(each)) ?? names[0]);
  const source = name && { name, url: `${api.jobPath(job.id)}/files/${name.split("/").map(encodeURIComponent).join("/")}` };
  const buttons = [button("View the result’s graph", artifact("model.onnx")), button("View the source’s graph", source)];
  return buttons.some(Boolean) && h(".row.links", null, buttons);
}

async function view({ name, url }) {
  const content = new DataTransfer();
  content.items.add(new File([await api.blob(url)], name.split("/").pop()));
  const frame = h("iframe", { src: "netron/index.html", title: `The graph of ${name}` });
  const dialog = h("dialog.viewer", { onclose: () => dialog.remove(), "aria-label": frame.title },
    h(".row.apart", null, h("h2", null, name), h("button", { onclick: () => dialog.close() }, "Close")), frame);
  document.body.append(dialog);
  dialog.showModal();

  // Netron's file picker gets its list of endings at the moment that it starts to listen.
  const picker = () => frame.contentDocument?.querySelector("#open-file-dialog[accept*=onnx]");
  while (dialog.open && !picker()) await api.pause(50);
  if (!dialog.open) return;
  picker().files = content.files;
  picker().dispatchEvent(new Event("change"));
}
