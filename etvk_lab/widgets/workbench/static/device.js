// The sheet that runs the graph on ExecuTorch's own runtime.

import { button, fill, form, formRow, h, note, textBox } from "./dom.js";
import { openSheet } from "./dialogs.js";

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
    if (error) return;
    bench.showTab("Compare");
    close();
  }
  const close = openSheet(bench, "Run on ExecuTorch's runtime", "small", [],
    form(submit,
      formRow("Runner", runner),
      formRow("Where", h("label.wb-check", {}, phone, "On a phone, through adb"), serial),
      h(".etvk-faint", {}, "The lab's run is pinned, to stand beside this one. For a run that you have recorded, open its .etdp file."),
      message, h(".wb-inline", {}, button("Run there", null, { type: "submit", primary: true }))));
}
