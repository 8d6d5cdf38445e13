// The headline figures, and the plots of latency and memory.

import { button, h, heading, hint, note, region } from "../../dom.js";
import { legendKey } from "./canvas.js";
import { showShader } from "./dialogs.js";
import { workaroundOffer } from "./device.js";

export function share(amount, most) {
  return `width: ${most ? (100 * amount) / most : 0}%`;
}

function tile(label, tone, { value, note: remark, change, tooltip } = {}, onclick) {
  return h(`.wb-tile.${tone}`, { title: tooltip, onclick },
    h("span.etvk-label", {}, label), h("b", {}, value ?? "–"), h("span.etvk-faint", {}, remark),
    h("span.wb-change", { title: ["time", "traffic"].includes(tone) && change ? "Against the run before this one" : null }, change));
}

export function headline(bench) {
  const element = h(".wb-tiles.wb-measured");
  function reveal(plot) {
    bench.showTab("Results");
    const section = bench.root.querySelector(`.wb-plot.${plot}`);
    if (section) section.closest(".wb-page").scrollTop = section.offsetTop;
  }
  const trafficTile = (traffic) => tile("Traffic", "traffic", traffic, () => bench.ask("colour", { colouring: "traffic" }));
  const show = region(element, ([{ time, peak, verdict, against = "PyTorch", cpu_note, device }, isChecking, traffic]) => [
    traffic.leads && trafficTile(traffic),
    tile("GPU time", "time", time, () => reveal("latency")),
    tile("Peak memory", "peak", peak, () => reveal("memory")),
    !traffic.leads && trafficTile(traffic),
    tile(`Against ${against}`, verdict?.tone ?? "", { ...verdict, ...(isChecking && { value: "Checking…" }), change: cpu_note },
      () => verdict?.node && bench.select(verdict.node)),
    h(".wb-device.etvk-faint", {}, device ? `On ${device}` : " "),
  ]);
  bench.watch(["results", "status", "traffic"], (results, { label, counting }, traffic) => {
    const pending = counting !== null ? `counting… ${counting}%` : results.device && !label && "not counted";
    show([results, results.verdict?.tone === "" && label.startsWith("Checking"), { note: pending, ...traffic }]);
  });
  return element;
}

function bars(bench, label, html) {
  const onclick = (event) => {
    const { target, dispatch } = event.target.closest("tr")?.dataset ?? {};
    const detail = event.target.closest("td:nth-child(2)");
    if (detail && dispatch) showShader(bench, { index: Number(dispatch), kernel: detail.textContent });
    else if (target) bench.select(target);
  };
  const element = h(".wb-bars", { role: "group", "aria-label": label, onclick });
  element.innerHTML = html; // Python escapes all the text in it
  return element;
}

function plots(bench, results) {
  const link = (name) => button(name, () => bench.select(name), { class: "wb-link" });
  const { kinds, slowest } = results;
  const total = kinds.reduce((sum, kind) => sum + kind.amount, 0);
  const byKind = [
    h(".wb-stacked", {}, kinds.map(({ colour, amount }) => h(".wb-bar", { style: `${share(amount, total)}; background: ${colour}` }))),
    h(".wb-keys.etvk-faint", {}, kinds.map(legendKey)),
  ];
  return [
    results.left_out && note("warning", results.left_out),
    ...results.warnings.map((text) => note("warning", text)),
    results.on_cpu.length && note("warning", h("details", {},
      h("summary", {}, `${results.cpu_note}, which GPU time leaves out`),
      h(".wb-reasons", {}, results.on_cpu.map(({ node, reason }) => h("div", {}, link(node), `: ${reason}`))))),
    h(".wb-columns", {}, results.plots.map(({ name, title, note: remark, bars: html }) =>
      h(`section.wb-plot.${name.toLowerCase()}`, {},
        heading(title, name === "Latency" && slowest && ["slowest node:", link(slowest.node), slowest.time]),
        h(".wb-remark.etvk-faint", {}, remark), name === "Memory" && byKind, bars(bench, name, html)))),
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
  const remarks = h(".wb-stack.wb-remarks");
  const showRemarks = region(remarks, ([verdict, fault, uncounted]) => [
    ["bad", "warning"].includes(verdict?.tone) && note(verdict.tone, verdict.sentence),
    fault.rows && workaroundOffer(bench, fault),
    uncounted?.length && note("", h("details", {}, h("summary", {}, "What the traffic leaves out"),
      h(".wb-reasons", {}, uncounted.map((text) => h("div", {}, text))))),
  ]);
  bench.watch(["results", "fault", "traffic"], ({ verdict }, fault, traffic) => showRemarks([verdict, fault, traffic.left_out]));
  return h(".wb-results", {}, remarks, message, body);
}
