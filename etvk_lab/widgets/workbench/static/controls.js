// The toggles for compile options, and the sliders for dims and scalars.

import { button, fill, h, note, region, segments } from "../../dom.js";

const MULTIPLES = [1, 4, 8, 16];
const SIZES_IN_VIEW = 3;

function labelled(label, title, ...controls) {
  return h(".wb-control", { title }, h("span.etvk-label", {}, label), controls);
}

function toggle(bench, { name, label, title, choices, value, idle }) {
  const control = labelled(label, idle || title,
    segments(label, choices, value, (chosen) => bench.ask("option", { name, value: chosen })),
    idle && h("span.wb-idle.etvk-faint", {}, idle));
  control.classList.toggle("idle", Boolean(idle));
  return control;
}

function slider(bench, { name, pad }) {
  let known; // Python's last word
  let [unanswered, isHeld, isUnsent] = [0, false, false];
  function show() {
    if (unanswered || isHeld) return; // an older value would undo the keys pressed since
    for (const input of [range, number]) Object.assign(input, known);
  }
  async function send({ target }) {
    // A key that is held down makes one change, when it comes up.
    if ((isUnsent = isHeld)) return;
    const value = target.valueAsNumber;
    unanswered++;
    const { error } = await bench.tell("resize", { name, value });
    unanswered--;
    if (!error) known.value = value;
    show();
  }
  function release(event) {
    isHeld = false;
    if (isUnsent) send(event);
    else if (event.type === "blur" || event.target === range) show();
  }
  const events = {
    onchange: send,
    onkeydown: (event) => (isHeld = /^(Arrow|Page)/.test(event.key)),
    onkeyup: release,
    onblur: release,
  };
  const number = h("input", { type: "number", "aria-label": `Value of ${name}`, ...events });
  const range = h("input", { type: "range", "aria-label": name, oninput: () => (number.value = range.value), ...events });
  const padding = h("div");
  const showPadding = region(padding, (chosen) =>
    segments(`Pad ${name}`, MULTIPLES, chosen, (multiple) => bench.ask("pad", { dim: name, multiple })));
  let last;
  return {
    elements: [
      labelled(name, pad ? "A dim" : "A scalar", h(".wb-inline", {}, range, number)),
      pad && labelled(`Pad ${name}`, `Pads ${name} to this multiple in every tensor`, padding),
    ],
    update({ min, max, value, pad }) {
      showPadding(pad);
      if (last === (last = `${min} ${max} ${value}`)) return; // leave a drag alone
      known = { min, max, value };
      show();
    },
  };
}

function savedShaders(bench, { folder, text }) {
  return note("warning", `${text} `, button(`Use ${folder}`, () => bench.ask("option", { name: "shaders", value: folder })));
}

/** The main toggles and the first sizes are always in view. The others fold away. */
export function controls(bench) {
  const [options, sizes, moreOptions, moreSizes] = Array.from({ length: 4 }, () => h(".wb-contents"));
  const folded = h(".wb-controls.wb-more", { hidden: true }, moreOptions, moreSizes);
  const changed = h("span.wb-changed");
  const more = button(["More", changed], () => {
    folded.hidden = !folded.hidden;
    more.setAttribute("aria-expanded", !folded.hidden);
  }, { class: "wb-fold", "aria-label": "More", "aria-expanded": "false" });
  const notice = h("div");
  let sliders = [];
  const toggles = (data) => data.map((each) => toggle(bench, each));
  const [showOptions, showMore] = [region(options, toggles), region(moreOptions, toggles)];
  const showNotice = region(notice, (saved) => saved.map((each) => savedShaders(bench, each)));
  const showSizes = region(sizes, (data) => {
    sliders = data.map((each) => slider(bench, each));
    const [first, rest] = [sliders.slice(0, SIZES_IN_VIEW), sliders.slice(SIZES_IN_VIEW)];
    const pads = first.map(({ elements }) => elements[1]).filter(Boolean);
    fill(moreSizes, pads.slice(1), rest.map((each) => each.elements));
    return [first.map(({ elements }) => elements[0]), pads[0]];
  });
  const element = h(".wb-settings", {}, h(".wb-controls", {}, options, sizes, more), folded, notice);
  bench.watch(["controls"], ({ main, others, sliders: data, summary, saved, recorded }) => {
    showOptions(main);
    showMore(others);
    showNotice(saved);
    showSizes(data.map(({ name, pad }) => ({ name, pad: pad !== null })));
    data.forEach((each, n) => sliders[n].update(each));
    fill(changed, summary && `: ${summary}`);
    element.classList.toggle("recorded", recorded);
  });
  return element;
}
