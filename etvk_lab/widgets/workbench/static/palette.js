// Adds to the graph: the list of ops, and the form for a new node or declaration.

import { button, fill, form, formRow, h, heading, hint, note, textBox } from "../../dom.js";
import { argumentFields, declarationFields, dimHint } from "./fields.js";

const NICKNAMES = { rotary: "rope", sdpa: "attention", linear: "matmul dense", view: "reshape", copy: "cast", batch_norm: "batchnorm2d" };
const DECLARATIONS = {
  Input: "A tensor given at each call",
  Scalar: "An int given at each call, such as a position",
  Constant: "A weight",
  State: "A tensor kept between calls, such as a cache",
};

function matchingOps(ops, text) {
  const joined = (name) => name.toLowerCase().replace(/[_-]/g, ""); // so that BatchNorm finds batch_norm
  const words = joined(text).split(/\s+/).filter(Boolean);
  const nicknames = (op) => Object.keys(NICKNAMES).filter((key) => op.name.includes(key)).map((key) => NICKNAMES[key]);
  const found = ops.filter((op) => words.every((word) => joined(`${op.origin} ${nicknames(op)}`).includes(word)));
  const rank = (op) => (joined(op.name) === words.join("") ? 0 : joined(op.name).startsWith(words[0]) ? 1 : 2);
  return found.sort((a, b) => rank(a) - rank(b));
}

/** The answer may come after the user has moved to that box. What they type must still replace it. */
function propose(box, text) {
  if (text == null || text === box.value) return;
  box.value = text;
  if (box === document.activeElement) box.select();
}

export function palettePanel(bench) {
  const [list, draft] = [h(".wb-ops"), h("div", { hidden: true })];
  const search = textBox("Search ops", "", {
    oninput: showOps,
    onkeydown: (event) => event.key === "Enter" && list.querySelector("button")?.click(),
  });
  const banner = h("div");
  let wire = null;
  /** `chosen` is a value's name and its reader's, or null to add at the end again. */
  bench.insertInto = (chosen) => {
    wire = chosen;
    fill(banner, wire && note("", `The new node goes between ${wire[0]} and ${wire[1]}. `,
      button("Cancel", () => bench.insertInto(null), { class: "wb-link" })));
    show(null);
    if (wire) bench.showTab("Add");
  };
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
      if ((await bench.tell(request, { name: name.value, ...(await details()) }, message)).error) {
        isSent = false;
        return message.scrollIntoView({ block: "nearest" });
      }
      search.value = "";
      showOps();
      bench.insertInto(null);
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
      kind === "input" && dimHint(),
      formRow("dtype", inputs.dtype),
      kind === "constant" && formRow("contents", inputs.contents),
    ];
    const name = nameBox("");
    draftForm(`New ${kind}`, DECLARATIONS[label], name, rows, "declare", () => inputs.read(kind));
    name.focus({ preventScroll: true });
  }

  /** Choosing a tensor asks for the draft again, so that the shapes of new tensors follow it. */
  async function draftNode(op, chosen, nameText, earlier = {}, armed = null) {
    const { result } = await bench.ask("draft", { op: op.op, chosen, wire });
    if (!result) return;
    const name = nameBox(nameText);
    const kept = result.fields.map((field) => {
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

    const texts = new Set(inputs.fields.filter((field) => !field.tensor && !field.usual && !(field.parameter in earlier)));
    for (const field of texts) field.control.oninput = () => texts.delete(field);

    // What was not typed follows the shapes that were, as a bias follows its weight.
    let following;
    async function follow() {
      const unseen = h("div"); // half a shape is no mistake yet
      const { result: drafted } = await bench.ask("draft", { op: op.op, chosen: choices() }, unseen);
      const guess = (parameter) => drafted?.fields.find((field) => field.parameter === parameter);
      for (const { parameter, control } of texts) propose(control, guess(parameter)?.text);
      for (const { parameter, shape } of tensors.filter((field) => !typed.has(field.parameter))) {
        propose(shape, guess(parameter)?.new?.shape);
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
    arm(armed ?? Math.max(tensors.findIndex((field) => field.new?.kind === "input"), 0));
    const remark = tensors.length && bench.get("values").length && "click a node to fill the marked argument";
    const rows = [result.note && note("warning", result.note), inputs.element, tensors.some((field) => field.new?.kind === "input") && dimHint()];
    draftForm(op.name, remark, name, rows, "add_node", async () => {
      await following;
      return { op: op.op, arguments: inputs.given(), wire };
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
  bench.watch(["values"], (values) => wire && !values.some(({ name }) => name === wire[0]) && bench.insertInto(null));
  return h(".wb-add.wb-stack", {}, banner, home, draft);
}
