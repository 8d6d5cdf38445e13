// Shows the frame that Python drew, sends back the controls' requests, and links cells on hover.

import { fill, h, region, segments, textBox } from "./dom.js";
import { betweenClicks, mount } from "./shared.js";

function control(model, { setting, label, options, value }) {
  const request = (chosen) => model.send({ setting, value: chosen });
  const field = options ? segments(label, options, value, request) : textBox(label, value, {
    class: "etvk-mono",
    size: 14,
    onchange: () => request(field.value),
    onkeydown: ({ key }) => key === "Enter" && request(field.value), // inside a notebook, Enter fires no change
  });
  return h(".etvk-picture-control", {}, h("span.etvk-label", {}, label), field);
}

function render({ model, el }) {
  const controls = h(".etvk-picture-controls");
  const problem = h(".etvk-note.bad", { role: "alert" });
  const facts = h(".etvk-picture-facts");
  const note = h(".etvk-note.warning");
  const canvas = h(".etvk-picture-canvas", { role: "img" });
  const tip = h(".etvk-picture-tip");
  // JupyterLab takes keys for its own commands unless the focused element itself says otherwise.
  controls.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = ""));
  const root = h(".etvk.etvk-card.etvk-picture", {}, controls, problem, facts, note, canvas, tip);
  const [unmount, whenFree] = [mount(model, el, root), betweenClicks(root)];

  function point(cell) {
    for (const lit of canvas.querySelectorAll(".linked, .grouped")) lit.removeAttribute("class");
    for (const [key, name] of [["group", "grouped"], ["link", "linked"]]) {
      if (cell?.dataset[key] === undefined) continue;
      const selector = `[data-${key}="${CSS.escape(cell.dataset[key])}"]`;
      for (const other of canvas.querySelectorAll(selector)) other.classList.add(name);
    }
    cell?.classList.add("linked");
    tip.textContent = cell?.dataset.tip ?? model.get("frame").hint;
    tip.classList.toggle("etvk-faint", !cell);
  }

  function say(box, text) {
    box.textContent = text;
    box.hidden = !text;
  }

  const showControls = region(controls, (data) => data.map((each) => control(model, each)));
  function show() {
    const frame = model.get("frame");
    showControls(frame.controls);
    fill(facts, Object.entries(frame.facts).map(([name, fact]) => h("div", {}, h(".etvk-label", {}, name), h("div", {}, fact))));
    say(note, frame.note);
    canvas.innerHTML = frame.svg; // Python escapes all the text in it
    canvas.ariaLabel = frame.title;
    point(null);
  }

  const showProblem = () => say(problem, model.get("problem"));
  canvas.onpointerover = (event) => point(event.target.closest("[data-tip]"));
  canvas.onpointerleave = () => point(null);
  model.on("change:frame", () => whenFree(show));
  model.on("change:problem", showProblem);
  show();
  showProblem();
  return unmount;
}

export default { render };
