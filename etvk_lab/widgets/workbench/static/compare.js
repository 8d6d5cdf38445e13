// Pinned runs, side by side.

import { button, fill, h, hint, region, textBox } from "../../dom.js";
import { share } from "./results.js";

function pinHeading(bench, name) {
  const link = (label, title, onclick, spoken) => button(label, onclick, { class: "wb-link", title, "aria-label": spoken });
  const parts = [
    link(name, "Go back to this run", () => bench.tell("restore", { name })),
    link("✎", "Rename", rename, `Rename ${name}`),
    link("×", "Unpin", () => bench.ask("unpin", { name }), `Unpin ${name}`),
  ];
  const cell = h("th", { scope: "col" }, parts);
  function rename() {
    const box = textBox("Pin's name", name, {
      onchange: () => bench.ask("rename_pin", { old: name, new: box.value.trim() }),
      onblur: () => setTimeout(() => fill(cell, parts)),
    });
    fill(cell, box);
    box.focus();
    box.select();
  }
  return cell;
}

function comparisonTable(bench, { columns, sections }) {
  const head = (name) => (name === null ? h("th", { scope: "col" }, "Now") : pinHeading(bench, name));
  const equalWidth = { style: `width: ${66 / columns.length}%` }; // so that the bars have one scale
  const row = ({ label, texts, amounts }, scale) => h("tr", {}, h("th.etvk-faint", { scope: "row" }, label),
    texts.map((text, n) => h("td", equalWidth, text,
      amounts?.[n] && h(".wb-bar", { style: share(amounts[n], Math.max(...(scale ?? amounts))) }))));
  return h("table.wb-comparison", {}, h("tr", {}, h("td"), columns.map(head)),
    sections.filter((section) => section.rows.length).map(({ title, rows, one_scale }) => [
      title && h("tr", {}, h("th.wb-section", { colspan: columns.length + 1 }, title)),
      rows.map((each) => row(each, one_scale && rows.flatMap(({ amounts }) => amounts))),
    ]));
}

export function comparePanel(bench) {
  const element = h(".wb-stack");
  bench.watch(["comparison"], region(element, (data) => [
    data.columns.length ? h(".wb-scroll", {}, comparisonTable(bench, data)) : hint("Press Pin run, and then change something, to see the two runs side by side."),
    data.columns.length === 1 && hint("Now change something, and the new run appears beside this one."),
  ]));
  return element;
}
