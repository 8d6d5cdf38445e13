// The top row: files, history, progress and runs.

import { button, fill, h, menu } from "../../dom.js";
import { showCode, showOpen, showSave } from "./dialogs.js";
import { showDevice } from "./device.js";

export function toolbar(bench) {
  const presets = menu("Presets", [["", "Presets"], ...bench.get("catalogue").presets], "", (name) => {
    presets.value = "";
    bench.ask("preset", { name });
  });
  presets.options[0].hidden = true;
  async function copyPython() {
    const { result } = await bench.ask("to_python");
    if (result) showCode(bench, "The graph and its options, as Python", result, true);
  }
  async function pin() {
    if (!(await bench.ask("pin")).error) bench.showTab("Compare");
  }
  const undo = button("Undo", () => bench.ask("undo"), { title: "Ctrl+Z" });
  const redo = button("Redo", () => bench.ask("redo"), { title: "Ctrl+Shift+Z" });
  const pinButton = button("Pin run", pin, { title: "Keep this run, to compare others with" });
  const device = button("On device…", () => showDevice(bench), { title: "Run on ExecuTorch's runtime, here or on a phone" });
  const run = button("Run", () => bench.ask("start"), { primary: true, title: "Measure again" });
  const automatic = h("input", {
    type: "checkbox",
    onchange: () => bench.ask("automatic", { on: automatic.checked }),
  });
  let wasAutomatic;
  bench.watch(["status"], (status) => {
    undo.disabled = !status.can_undo;
    redo.disabled = !status.can_redo;
    pinButton.disabled = !status.current;
    run.disabled = device.disabled = !status.runnable;
    // Progress that was sent before Python heard of a click must not undo that click.
    if (status.automatic !== wasAutomatic) automatic.checked = status.automatic;
    wasAutomatic = status.automatic;
  });
  return h(".wb-toolbar.etvk-row", {},
    h("b.wb-title", {}, "Workbench"), presets,
    button("Open…", () => showOpen(bench)), button("Save…", () => showSave(bench)),
    button("Copy as Python", copyPython), h(".wb-rule"), undo, redo, progress(bench),
    h("label.wb-check", { title: "Run after every change" }, automatic, "Auto-run"), pinButton, device, run);
}

function progress(bench) {
  const label = h("span.wb-name.etvk-faint", { role: "status" });
  const bar = h(".wb-progress", { role: "progressbar", "aria-label": "Progress" });
  const cancel = button("Cancel", () => bench.ask("cancel"));
  bench.watch(["status"], (status) => {
    const state = status.label ? "busy" : status.current ? "current" : status.error ? "failed" : "stale";
    fill(label, status.label ? `${status.label}…` : state === "stale" && status.runnable && "Not measured yet");
    bar.hidden = !status.label;
    cancel.hidden = !status.label && status.counting === null;
    bar.style.width = `${100 * status.done}%`;
    bar.setAttribute("aria-valuenow", Math.round(100 * status.done));
    bench.root.dataset.state = state;
    bench.root.classList.toggle("stale", !status.current);
  });
  return h(".wb-status", {}, label, bar, cancel);
}
