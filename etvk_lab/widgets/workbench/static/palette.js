// Adds to the graph: the list of ops, and the form for a new node or declaration.

import { button, fill, form, formRow, h, heading, hint, textBox } from "./dom.js";
import { argumentFields, declarationFields } from "./fields.js";

const NICKNAMES = { rotary: "rope", sdpa: "attention", linear: "matmul dense", view: "reshape", copy: "cast" };
const DECLARATIONS = {
  Input: "A tensor given at each call",
  Scalar: "An int given at each call, such as a position",
  Constant: "A weight",
  State: "A tensor kept between calls, such as a cache",
};

function matchingOps(ops, text) {
  const words = text.toLowerCase().split(/\s+/).filter(Boolean);
  const nicknames = (op) => Object.keys(NICKNAMES).filter((key) => op.name.includes(key)).map((key) => NICKNAMES[key]);
  const found = ops.filter((op) => words.every((word) => `${op.origin} ${nicknames(op)}`.toLowerCase().includes(word)));
  const rank = (op) => (op.name === words[0] ? 0 : op.name.startsWith(words[0]) ? 1 : 2);
  return found.sort((a, b) => rank(a) - rank(b));
}

export function palettePanel(bench) {
  const [list, draft] = [h(".wb-ops"), h("div", { hidden: true })];
  const search = textBox("Search ops", "", {
    oninput: showOps,
    onkeydown: (event) => event.key === "Enter" && list.querySelector("button")?.click(),
  });
  const home = h(".wb-stack.wb-palette", {},
    h(".etvk-row", {}, h("span.etvk-label", {}, "Declare"), Object.entries(DECLARATIONS).map(
      ([label, title]) => button(label, () => draftDeclaration(label), { title }))),
    search, list);

  function showOps() {
    search.placeholder = `Search ${bench.get("catalogue").ops.length} ops`;
    const ops = matchingOps(bench.get("catalogue").ops, search.value);
    fill(list, ops.map((op) => button(
      [h("b", {}, op.name), h("span.wb-grow.wb-name.etvk-faint", {}, op.parameters), h("span.etvk-faint", {}, op.origin.replace(`.${op.name}`, ""))],
      () => draftNode(op, {}, ""),
      { "aria-label": op.origin, title: `${op.origin}(${op.parameters})` },
    )), !ops.length && hint("No op matches."));
  }

  function show(content) {
    [home.hidden, draft.hidden, bench.takeValue] = [Boolean(content), !content, null];
    fill(draft, content);
  }

  function draftForm(title, remark, name, rows, request, details) {
    const message = h("div");
    let isSent = false;
    async function submit() {
      if (isSent) return;
      isSent = true;
      if ((await bench.ask(request, { name: name.value, ...(await details()) }, message)).error) {
        isSent = false;
        return message.scrollIntoView({ block: "nearest" });
      }
      search.value = "";
      showOps();
      show(null);
    }
    show(form(submit, heading(title, remark), formRow("name", name), rows, message, h(".etvk-row.wb-actions", {},
      button("Add to graph", null, { type: "submit", primary: true }), button("Back", () => show(null)))));
  }

  const nameBox = (text) => textBox("New name", text, { placeholder: "automatic" });

  function draftDeclaration(label) {
    const kind = label.toLowerCase();
    const inputs = declarationFields(bench, "New ", { shape: kind === "input" ? "1, 8, 64" : "64, 64" });
    const rows = kind !== "scalar" && [
      formRow("shape", inputs.shape),
      kind === "input" && formRow("", h("span.etvk-faint", {}, "S<=64 declares a dim, which gets a slider.")),
      formRow("dtype", inputs.dtype),
      kind === "constant" && formRow("contents", inputs.contents),
    ];
    const name = nameBox("");
    draftForm(`New ${kind}`, DECLARATIONS[label], name, rows, "declare", () => inputs.read(kind));
    name.focus({ preventScroll: true });
  }

  /** Choosing a tensor asks for the draft again, so that the shapes of new tensors follow it. */
  async function draftNode(op, chosen, nameText, earlier = {}, armed = 0) {
    const { result } = await bench.ask("draft", { op: op.op, chosen });
    if (!result) return;
    const name = nameBox(nameText);
    const kept = result.map((field) => {
      const edit = earlier[field.parameter];
      if (edit === undefined) return field;
      const guess = { shape: field.new?.shape ?? edit.shape };
      return { ...field, usual: false, ...(typeof edit === "string" ? { text: edit, new: null } : { new: { ...edit, ...guess } }) };
    });
    /** For each tensor: a value's name, a declaration whose shape was typed, or "" to have one guessed. */
    const choices = () => Object.fromEntries(tensors.map(({ parameter, read }) => {
      const isDecided = typeof read() === "string" || typed.has(parameter);
      return [parameter, isDecided ? read() : ""];
    }));
    const inputs = argumentFields(bench, kept, () => {
      const decided = Object.entries(choices()).filter(([parameter]) => typed.has(parameter));
      draftNode(op, choices(), name.value, { ...earlier, ...inputs.changed(), ...Object.fromEntries(decided) }, armed);
    });
    const tensors = inputs.fields.filter((field) => field.tensor && !field.usual);
    const typed = new Set(Object.keys(chosen).filter((parameter) => chosen[parameter].shape !== undefined));

    // Shapes that were not typed follow those that were, as a bias follows its weight.
    let following;
    async function follow() {
      const unseen = h("div"); // half a shape is no mistake yet
      const { result: guesses = [] } = await bench.ask("draft", { op: op.op, chosen: choices() }, unseen);
      for (const { parameter, shape } of tensors.filter((field) => !typed.has(field.parameter))) {
        shape.value = guesses.find((guess) => guess.parameter === parameter)?.new?.shape ?? shape.value;
      }
    }
    for (const { parameter, shape } of tensors) {
      shape.oninput = () => {
        typed.add(parameter);
        following = follow();
      };
    }
    const arm = (place) => {
      armed = place % tensors.length;
      tensors.forEach((field, n) => field.row.classList.toggle("armed", n === armed));
    };
    tensors.forEach((field, n) => (field.control.onfocus = () => arm(n)));
    arm(armed);
    const remark = tensors.length && bench.get("values").length && "click a node to fill the marked argument";
    draftForm(op.name, remark, name, inputs.element, "add_node", async () => {
      await following;
      return { op: op.op, arguments: inputs.given() };
    });
    bench.takeValue = (value) => {
      if (!draft.offsetParent) return false;
      const isTensor = bench.get("values").find((each) => each.name === value).tensor;
      const target = isTensor ? tensors[armed] : inputs.fields.find((field) => !field.tensor);
      if (isTensor) arm(armed + 1);
      target?.connect(value);
      return Boolean(target);
    };
  }

  bench.watch(["catalogue"], showOps);
  const panel = h(".wb-add", {}, home, draft);
  // The second click of a pair would land on whatever the first has put under the pointer.
  panel.addEventListener("click", (event) => {
    if (event.detail < 2 || !event.target.closest("button")) return;
    event.preventDefault();
    event.stopPropagation();
  }, true);
  return panel;
}
