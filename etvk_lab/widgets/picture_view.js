// Shows the frame that Python drew, sends back the controls' requests, and links cells on hover.

import { betweenClicks, mount } from "./shared.js";

function element(tag, className, ...children) {
  const made = Object.assign(document.createElement(tag), { className });
  made.append(...children);
  return made;
}

function control({ setting, label, options, value }, request) {
  let field;
  if (options) {
    const buttons = options.map(([option, caption]) => {
      const button = element("button", "", caption);
      button.setAttribute("aria-pressed", option === value);
      button.dataset.key = `${setting} ${option}`;
      button.onclick = () => request(setting, option);
      return button;
    });
    field = element("span", "etvk-segments", ...buttons);
    field.role = "group";
  } else {
    field = Object.assign(element("input", "etvk-mono"), { value, size: 14, spellcheck: false });
    field.dataset.key = setting;
    field.onchange = () => request(setting, field.value);
    field.onkeydown = (event) => {
      if (event.key === "Enter") field.onchange(); // inside a notebook, Enter fires no change
    };
  }
  field.ariaLabel = label;
  return element("div", "etvk-picture-control", element("span", "etvk-label", label), field);
}

function render({ model, el }) {
  const controls = element("div", "etvk-picture-controls");
  const problem = element("div", "etvk-note bad");
  const facts = element("div", "etvk-picture-facts");
  const note = element("div", "etvk-note warning");
  const canvas = element("div", "etvk-picture-canvas");
  const tip = element("div", "etvk-picture-tip");
  problem.role = "alert";
  // JupyterLab takes keys for its own commands unless the focused element itself says otherwise.
  controls.addEventListener("focusin", ({ target }) => (target.dataset.lmSuppressShortcuts = ""));
  const parts = [controls, problem, facts, note, canvas, tip];
  const root = element("div", "etvk etvk-card etvk-picture", ...parts);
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

  function show() {
    const frame = model.get("frame");
    const focused = controls.contains(document.activeElement) && document.activeElement.dataset.key;
    const request = (setting, value) => model.send({ setting, value });
    controls.replaceChildren(...frame.controls.map((each) => control(each, request)));
    if (focused) controls.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus();
    facts.replaceChildren(
      ...Object.entries(frame.facts).map(([name, fact]) =>
        element("div", "", element("div", "etvk-label", name), element("div", "", fact)),
      ),
    );
    say(note, frame.note);
    canvas.innerHTML = frame.svg; // Python escapes all the text in it
    canvas.ariaLabel = frame.title;
    point(null);
  }

  const showProblem = () => say(problem, model.get("problem"));
  canvas.role = "img";
  canvas.onpointerover = (event) => point(event.target.closest("[data-tip]"));
  canvas.onpointerleave = () => point(null);
  model.on("change:frame", () => whenFree(show));
  model.on("change:problem", showProblem);
  show();
  showProblem();
  return unmount;
}

export default { render };
