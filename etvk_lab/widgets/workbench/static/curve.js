// Time, memory and traffic against a dim, for the current settings and each pin.

import { button, form, h, hint, menu, note, region } from "../../dom.js";
import { legendKey } from "./canvas.js";

function sweepForm(bench, sliders) {
  const message = h("div");
  const names = menu("Dim to sweep", sliders, sliders[0], () => (limit.value = ""));
  const limit = h("input", { type: "number", placeholder: "max", "aria-label": "Sweep up to" });
  const sweep = () => bench.ask("sweep", { name: names.value, up_to: limit.value ? limit.valueAsNumber : null }, message);
  const go = button("Sweep", null, { type: "submit", primary: true });
  return form(sweep, h(".etvk-row", {}, go, names, h("span.etvk-faint", {}, "up to"), limit), message);
}

function drawnCharts({ charts, legend, devices, current }) {
  const chart = (svg) => new DOMParser().parseFromString(svg, "image/svg+xml").documentElement;
  return [
    !current && note("warning", "The settings or pins have changed since this sweep."),
    h(`.wb-charts.${current ? "" : "stale"}`, {}, legend.map(legendKey), h(".wb-columns", {}, charts.map(chart)),
      devices && h(".etvk-faint", {}, `On ${devices}. A band is the spread. The points are not checked against PyTorch.`)),
  ];
}

export function curvePanel(bench) {
  const [top, body] = [h("div"), h(".wb-stack")];
  const showForm = region(top, (names) => names.length && sweepForm(bench, names));
  const showCharts = region(body, ({ charts, names }) => {
    if (charts.legend) return drawnCharts(charts);
    return hint(names.length ? "Sweep draws time, memory and traffic against a dim, for these settings and for each pin."
      : "A curve needs a dim or a scalar. In an input's shape, S<=64 declares a dim.");
  });
  bench.watch(["charts", "controls"], (charts, { sliders }) => {
    const names = sliders.map(({ name }) => name);
    showForm(names);
    showCharts({ charts, names });
  });
  return h(".wb-stack", {}, top, body);
}
