// Show the view that the address names.

import { watchConnection } from "./connection.js";
import { fill, part } from "./dom.js";
import { problem } from "./failures.js";
import { showJob } from "./job.js";
import { showJobs } from "./jobs.js";
import { watchKey } from "./key.js";
import { showUpload } from "./upload.js";

const main = part("main");
let leaving = new AbortController();

async function route() {
  leaving.abort();
  const { signal } = (leaving = new AbortController());
  const [, section, id] = location.hash.split("/");
  document.title = "Modelkiln";
  fill(main);
  try {
    await (section !== "jobs" ? showUpload(main, signal) : id ? showJob(main, id, signal) : showJobs(main, signal));
  } catch (error) {
    if (!signal.aborted) fill(main, problem(error));
  }
}

addEventListener("hashchange", () => {
  route();
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
});
// A file that is dropped elsewhere than on the first page must not replace the page.
for (const kind of ["dragover", "drop"]) addEventListener(kind, (event) => event.preventDefault());
watchKey();
watchConnection();
route();
