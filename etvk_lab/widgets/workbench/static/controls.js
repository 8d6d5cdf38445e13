// The toggles for compile options, and the sliders for dims and scalars.

import { h, region, segments } from "./dom.js";

const MULTIPLES = [1, 4, 8, 16];

function labelled(label, title, ...controls) {
  return h(".wb-control", { title }, h("span.etvk-label", {}, label), controls);
}

function toggles(bench, options) {
  const toggle = (label, name, choices, title) => labelled(label, title,
    segments(label, choices, options[name], (value) => bench.ask("option", { name, value })));
  const storages = ["auto", "buffer", "texture", ...(options.exported ? ["exported"] : [])];
  return [
    toggle("Storage", "storage", storages, "Where activations and caches live"),
    toggle("Weights", "weight_storage", ["buffer", "texture"], "Where weights live. Matrix units read only buffers."),
    toggle("Packing", "packing", ["auto", "width", "height", "channels"], "The dim whose neighbours share a texel"),
    toggle("Precision", "precision", [[null, "native"], "fp16"], "fp16 stores floats as halves. Sums stay fp32."),
    toggle("Fusion", "fuse", [[true, "on"], [false, "off"]], "Whether rewrite rules merge nodes"),
    toggle("Attention", "attention", ["staged", "flash"], "Staged attention stores its scores. Flash does not."),
    toggle("Align scores", "align", MULTIPLES, "Pads the S and context dims of staged attention's scores"),
    options.edited && toggle("Shaders", "shaders", [[null, "library"], [options.edited, "edited"]],
      `Whether the files in ${options.edited} replace the library's`),
  ];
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
    const { error } = await bench.ask("resize", { name, value });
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

export function controls(bench) {
  const [options, sizes] = [h(".wb-contents"), h(".wb-contents")];
  let sliders = [];
  const showOptions = region(options, (data) => toggles(bench, data));
  const showSizes = region(sizes, (data) => {
    sliders = data.map((each) => slider(bench, each));
    return sliders.map((each) => each.elements);
  });
  bench.watch(["controls"], ({ sliders: data, ...rest }) => {
    showOptions(rest);
    showSizes(data.map(({ name, pad }) => ({ name, pad: pad !== null })));
    data.forEach((each, n) => sliders[n].update(each));
  });
  return h(".wb-controls", {}, options, sizes);
}
