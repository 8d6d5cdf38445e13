// The headline figures, and the plots of latency and memory.

import { button, h, heading, hint, note, region } from "./dom.js";
import { legendKey } from "./canvas.js";

export function share(amount, most) {
  return `width: ${most ? (100 * amount) / most : 0}%`;
}

function tile(label, tone, { value, note: remark, change, tooltip } = {}, onclick) {
  return h(`.wb-tile.${tone}`, { title: tooltip, onclick },
    h("span.etvk-label.wb-name", { title: label }, label), h("b", {}, value ?? "–"),
    h("span.etvk-faint.wb-name", { title: remark }, remark ?? " "),
    h("span.wb-change.wb-name", { title: change && `Against the run before this one: ${change}` }, change || " "));
}

export function headline(bench) {
  const element = h(".wb-tiles.wb-measured");
  bench.watch(["results"], region(element, ({ time, peak, verdict, cpu_note, device }) => [
    tile("GPU time", "time", time),
    tile("Peak memory", "peak", peak),
    tile(`Against ${verdict?.against ?? "PyTorch"}`, verdict ? (verdict.ok ? "good" : "bad") : "",
      verdict ? { ...verdict, value: `${verdict.ok ? "✓" : "✗"} ${verdict.value}`, change: cpu_note } : { change: cpu_note },
      () => verdict?.node && bench.select(verdict.node)),
    h(".wb-device.etvk-faint", {}, device ? `On ${device}` : " "),
  ]));
  return element;
}

function bars(bench, label, html) {
  const onclick = (event) => {
    const target = event.target.closest("tr")?.dataset.target;
    if (target) bench.select(target);
  };
  const element = h(".wb-bars", { role: "group", "aria-label": label, onclick });
  element.innerHTML = html; // Python escapes all the text in it
  return element;
}

function plots(bench, results) {
  const link = (name) => button(name, () => bench.select(name), { class: "wb-link" });
  const total = results.kinds.reduce((sum, kind) => sum + kind.amount, 0);
  return [
    results.verdict?.ok === false && note("bad", results.verdict.problem),
    ...results.warnings.map((text) => note("warning", text)),
    results.on_cpu.length && note("warning", h("details", {},
      h("summary", {}, `${results.cpu_note}, which GPU time leaves out`),
      h(".wb-reasons", {}, results.on_cpu.map(({ node, reason }) => h("div", {}, link(node), `: ${reason}`))))),
    h("section.wb-plot.latency", {},
      heading(results.latency_title,
        results.slowest && ["slowest node:", link(results.slowest.node), results.slowest.time]),
      h(".wb-remark.etvk-faint", {}, results.latency_note),
      bars(bench, "Latency", results.latency)),
    results.memory_note && h("section.wb-plot.memory", {},
      heading("Memory", "the peak by kind, then each tensor; padding is fainter"),
      h(".wb-stacked", {}, results.kinds.map(({ colour, amount }) =>
        h(".wb-bar", { style: `${share(amount, total)}; background: ${colour}` }))),
      h(".wb-keys.etvk-faint", {}, results.kinds.map(legendKey)),
      h(".wb-remark.etvk-faint", {}, results.memory_note),
      bars(bench, "Memory", results.memory)),
  ];
}

export function resultsPanel(bench) {
  const [message, body] = [h("div"), h(".wb-plots.wb-measured")];
  const showMessage = region(message, (text) => text && hint(text));
  const showPlots = region(body, (results) => results.device && plots(bench, results));
  bench.watch(["results", "status"], (results, status) => {
    const advice = !status.runnable ? "There is nothing to measure until the graph has an output."
      : status.label ? "Measuring…" : "Press Run to measure the graph.";
    showMessage(!results.device && !status.error && advice);
    showPlots(results);
  });
  return h(".wb-results", {}, message, body);
}
