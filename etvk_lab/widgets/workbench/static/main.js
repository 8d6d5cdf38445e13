// Puts the Workbench together. The page holds no graph: it shows Python's traits, and asks.

import { betweenClicks, mount, notebookOf } from "../../shared.js";
import { button, fill, h, note, region } from "../../dom.js";
import { keyboard } from "./keyboard.js";
import { toolbar } from "./toolbar.js";
import { controls } from "./controls.js";
import { canvas } from "./canvas.js";
import { headline, resultsPanel } from "./results.js";
import { inspectorPanel } from "./inspector.js";
import { palettePanel } from "./palette.js";
import { comparePanel } from "./compare.js";
import { curvePanel } from "./curve.js";

/** What all the parts share. */
function connect(model, root) {
  const pending = new Map();
  const prefix = Math.random().toString(36); // every view of a widget hears every reply
  const whenFree = betweenClicks(root);
  let count = 0;
  const refusals = new Set();
  const bench = {
    root,
    path: "graph.etvk",
    toast: h(".wb-toast"),
    disposers: [],
    get: (name) => model.get(`_${name}`),

    /** Calls `show` with these traits, now and whenever one changes. */
    watch(names, show) {
      const update = () => show(...names.map(bench.get));
      for (const name of names) listen(`change:_${name}`, () => whenFree(update));
      update();
    },

    /** Resolves to { result } or { error }. A refusal shows in `place`, or else on the canvas. */
    async ask(request, details = {}, place = null) {
      const id = `${prefix} ${count++}`;
      const answer = await new Promise((resolve) => {
        pending.set(id, resolve);
        model.send({ id, request, details });
      });
      if (place) fill(place, answer.error && refusal(answer.error));
      else bench.say("bad", answer.error);
      return answer;
    },

    /** For a request whose result is a message. */
    async tell(request, details, place) {
      const answer = await bench.ask(request, details, place);
      if (answer.result) bench.say("", answer.result);
      return answer;
    },

    /** Opens a file in JupyterLab's editor. The path starts from the notebook's folder. */
    openFile(path) {
      const folder = notebookOf(model)?.path.replace(/[^/]*$/, "");
      if (folder === undefined) return;
      const link = h("span", {
        "data-commandlinker-command": "docmanager:open",
        "data-commandlinker-args": JSON.stringify({ path: folder + path }),
      });
      root.appendChild(link).click();
      link.remove();
    },

    say(tone, text) {
      const dismiss = button("×", () => fill(bench.toast), { class: "wb-link", "aria-label": "Dismiss" });
      fill(bench.toast, text && note(tone, h("span.wb-grow", {}, text), dismiss));
    },

    async select(name) {
      await bench.ask("select", { name });
      if (name !== null) bench.showTab("Inspect");
      else if (bench.tab === "Inspect") bench.showTab("Results");
    },
  };
  function listen(event, callback) {
    model.on(event, callback);
    bench.disposers.push(() => model.off(event, callback));
  }
  // A message is about the graph as it was, and a refusal also about what had been typed.
  function refusal(text) {
    const element = note("bad", text);
    refusals.add(element);
    return element;
  }
  function forgetRefusals() {
    refusals.forEach((element) => element.remove());
    refusals.clear();
  }
  let { epoch } = bench.get("status");
  root.addEventListener("input", forgetRefusals);
  listen("change:_status", () => {
    if (epoch === (epoch = bench.get("status").epoch)) return;
    forgetRefusals();
    fill(bench.toast);
  });
  listen("msg:custom", (answer) => {
    pending.get(answer.id)?.(answer);
    pending.delete(answer.id);
  });
  return bench;
}

function sidePanel(bench) {
  const panels = {
    Results: resultsPanel(bench),
    Inspect: inspectorPanel(bench),
    Add: palettePanel(bench),
    Compare: comparePanel(bench),
    Curve: curvePanel(bench),
  };
  const names = Object.keys(panels);
  const tabs = names.map((name) => button(name, () => bench.showTab(name), { role: "tab" }));
  const pages = names.map((name) => h(".wb-page", { role: "tabpanel", "aria-label": name }, panels[name]));
  let isWide = false;
  const widen = button("Wide", () => ((isWide = !isWide), bench.showTab(bench.tab)),
    { class: "wb-widen", title: "Give results and curves the whole width" });
  bench.showTab = (chosen) => {
    bench.tab = chosen;
    widen.hidden = ["Inspect", "Add"].includes(chosen); // those need the graph
    widen.setAttribute("aria-pressed", isWide);
    bench.root.classList.toggle("wide", isWide && !widen.hidden);
    names.forEach((name, n) => {
      tabs[n].setAttribute("aria-selected", name === chosen);
      pages[n].hidden = name !== chosen;
    });
  };
  const failure = h(".wb-failure");
  const showFailure = region(failure, (text) => text && note("bad", text));
  bench.watch(["status"], (status) => showFailure(status.error));
  let identity;
  bench.watch(["canvas"], (drawn) => {
    if (identity !== drawn.identity) bench.showTab(drawn.empty ? "Add" : "Results");
    identity = drawn.identity;
  });
  const side = h(".wb-side", {}, headline(bench), failure, h(".wb-tabs", { role: "tablist" }, tabs, widen), pages);
  // The second click of a pair would land on whatever the first has put under the pointer.
  side.addEventListener("click", (event) => {
    if (event.detail < 2 || !event.target.closest("button, .wb-bars")) return;
    event.preventDefault();
    event.stopPropagation();
  }, true);
  return side;
}

export default {
  render({ model, el }) {
    const root = h(".etvk.etvk-card.wb", { tabindex: -1 });
    const bench = connect(model, root);
    keyboard(bench);
    // A file that the graph depends on may have been edited while the pointer was elsewhere.
    root.onpointerenter = () => model.send({ request: "refresh" });
    fill(root, toolbar(bench), controls(bench), h(".wb-main", {}, canvas(bench), sidePanel(bench), bench.toast));
    bench.disposers.push(mount(model, el, root));
    return () => {
      bench.disposers.forEach((dispose) => dispose());
      try {
        model.send({ request: "release" }); // a cell that is run again must not keep its old program
      } catch {
        // The kernel has gone, and its memory with it.
      }
    };
  },
};
