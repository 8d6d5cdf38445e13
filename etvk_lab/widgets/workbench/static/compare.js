// Pinned runs, side by side.

import { button, h, hint, region } from "./dom.js";
import { share } from "./results.js";

function comparisonTable(bench, { columns, sections }) {
  const head = (name) => h("th", { scope: "col" }, name === null ? "Now" : [
    button(name, () => bench.ask("restore", { name }), { class: "wb-link", title: "Go back to this run's graph and options" }),
    button("×", () => bench.ask("unpin", { name }), { class: "wb-link", "aria-label": `Unpin ${name}`, title: "Unpin" }),
  ]);
  const row = ({ label, texts, amounts }, scale) => h("tr", {}, h("th.etvk-faint", { scope: "row" }, label),
    texts.map((text, n) => h("td", {}, text,
      amounts?.[n] && h(".wb-bar", { style: share(amounts[n], Math.max(...(scale ?? amounts))) }))));
  return h("table.wb-comparison", { style: `--columns: ${columns.length}` }, h("tr", {}, h("td"), columns.map(head)),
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
