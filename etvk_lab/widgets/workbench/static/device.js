// Runs on ExecuTorch's own runtime, and workarounds for its faults.

import { button, fill, form, formRow, h, note, textBox } from "../../dom.js";
import { openSheet, showCode, showSave } from "./dialogs.js";

export function showDevice(bench) {
  const message = h("div");
  const last = bench.device ?? {};
  const runner = textBox("Runner", last.runner ?? "", { placeholder: "The path of your executor_runner" });
  const phone = h("input", { type: "checkbox", checked: Boolean(last.phone) });
  const serial = textBox("Serial", last.serial ?? "", { placeholder: "Its serial, if there are several" });
  async function submit() {
    bench.device = { runner: runner.value.trim(), phone: phone.checked, serial: serial.value.trim() };
    const adb = phone.checked && (bench.device.serial || true);
    fill(message, note("", "Exporting and running… ", button("Cancel", () => bench.ask("cancel"))));
    const { error } = await bench.ask("run_native", { runner: bench.device.runner || null, adb }, message);
    const isBlamed = Boolean(bench.get("fault").rows);
    if (error && error !== bench.get("fault").sentence) return;
    bench.showTab(isBlamed ? "Results" : "Compare");
    close();
  }
  const close = openSheet(bench, "Run on ExecuTorch's runtime", "small", [],
    form(submit,
      formRow("Runner", runner),
      formRow("Where", h("label.wb-check", {}, phone, "On a phone, through adb"), serial),
      h(".etvk-faint", {}, "The lab's run is pinned, to stand beside this one. For a run that you have recorded, open its .etdp file."),
      message, h(".wb-inline", {}, button("Run there", null, { type: "submit", primary: true }))));
}

export function workaroundOffer(bench, { sentence, device, rows }) {
  const message = h("div");
  async function find() {
    offer.disabled = true;
    await bench.ask("workarounds", {}, message);
    offer.disabled = false;
  }
  async function showPython(row) {
    const { result } = await bench.ask("cure_to_python", { row }, message);
    if (result) showCode(bench, "The export with this workaround", result, true);
  }
  const offer = button("Find workarounds", find, { primary: true });
  const link = (label, onclick) => button(label, onclick, { class: "wb-link" });
  const line = ({ cure, ok, times, problem }, row) => h("tr", {}, h("td", {}, `${ok ? "✓" : "✗"} ${cure}`),
    ok ? [times.map((time) => h("td.wb-figure", {}, time)),
      h("td.wb-figure", {}, link("Save .pte…", () => showSave(bench, row)), link("Python", () => showPython(row)))]
      : h("td.etvk-faint", { colspan: 3 }, h("details", {}, h("summary", {}, "still fails"), problem)));
  return [
    sentence && note("bad", sentence),
    !rows.length ? h(".wb-inline", {}, offer, h("span.etvk-faint", {}, "Exports and checks the model again for each cure."))
      : [h("table.wb-cures", {}, h("tr.etvk-faint", {}, ["Workaround", "GPU time", "whole call", ""].map((title) => h("td", {}, title))), rows.map(line)),
        h(".wb-remark.etvk-faint", {}, `On ${device}. GPU time leaves out the ops on the CPU.`)],
    message,
  ];
}
