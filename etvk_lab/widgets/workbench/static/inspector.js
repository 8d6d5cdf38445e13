// The selected node or tensor: its arguments, layout, values and shaders.

import { button, fill, form, formRow, h, heading, hint, menu, note, region, segments, textBox } from "../../dom.js";
import { showShader } from "./dialogs.js";
import { argumentFields, declarationFields, dimHint } from "./fields.js";

function identity(bench, { name, kind, place }) {
  const message = h("div");
  const box = textBox("Name", name, {
    title: "Rename",
    onchange: () => bench.ask("rename", { old: name, new: box.value }, message),
  });
  return [
    h(".wb-inline.wb-identity", {}, box, h("span.etvk-faint.wb-name", { title: kind }, kind),
      button("Delete", () => bench.ask("delete", { name }, message))),
    place && h(".wb-place.etvk-faint", {}, `From ${place}`),
    message,
  ];
}

function argumentForm(bench, { name, fields }) {
  const message = h("div");
  const submit = () => bench.tell("set_arguments", { node: name, arguments: inputs.changed() }, message);
  const inputs = argumentFields(bench, fields, submit);
  const apply = button("Apply", null, { type: "submit", primary: true, hidden: true });
  for (const field of inputs.fields.filter((each) => each.tensor && each.text !== "None")) {
    const show = button("→", () => bench.select(field.text), { "aria-label": `Select ${field.text}`, title: `Select ${field.text}` });
    field.control.after(show);
  }
  const element = form(submit, heading("Arguments"), inputs.element, message, h("div", {}, apply));
  element.oninput = () => (apply.hidden = !Object.keys(inputs.changed()).length);
  return element;
}

function declarationForm(bench, { name, declared }) {
  const message = h("div");
  const inputs = declarationFields(bench, "", declared);
  const isConstant = declared.kind === "constant";
  const submit = () => bench.tell("redeclare", { name, ...inputs.read(declared.kind) }, message);
  const apply = button(isConstant ? "Replace its elements" : "Apply", null, { type: "submit", primary: true, hidden: true });
  const element = form(submit, formRow("shape", inputs.shape, inputs.dtype, isConstant && inputs.contents),
    declared.kind === "input" && dimHint(), message, h("div", {}, apply));
  element.oninput = () => (apply.hidden = false);
  return element;
}

function layoutForm(bench, { value, results }) {
  const { name } = value;
  const message = h("div");
  const change = (changes) => bench.ask("layout", { name, ...changes }, message);
  const multiples = value.axes.map(({ size, multiple }, axis) => h("label.wb-check", {},
    h("span.etvk-faint", {}, `${size}:`),
    h("input", {
      type: "number", min: 1, value: multiple, "aria-label": `Pad axis ${axis}`,
      title: "This axis is padded to a multiple of this", "data-key": `axis ${axis}`,
      onchange: () => change({ pad: multiples.map((label) => label.lastChild.valueAsNumber) }),
    })));
  const output = h("input", {
    type: "checkbox",
    checked: value.output,
    onchange: () => bench.ask("output", { name, on: output.checked }, message),
  });
  return [
    heading(value.tensor ? "Tensor" : "Integer", value.type),
    results?.length > 1 && formRow("result", menu("Result", results, name, bench.select)),
    value.tensor && [
      formRow("storage", segments("Tensor storage", ["auto", "buffer", "texture"], value.storage, (storage) => change({ storage }))),
      formRow("packing", segments("Tensor packing", ["auto", "width", "height", "channels"], value.packing, (packing) => change({ packing }))),
      multiples.length && formRow("pad to", multiples),
    ],
    formRow("", h("label.wb-check", {}, output, "An output of the graph")),
    message,
  ];
}

function valuesView(bench, { name, other_runtime }) {
  const place = h(".wb-stack");
  async function load() {
    fill(place, h(".etvk-faint", {}, "Reading…"));
    const { result } = await bench.ask("values", { name }, place);
    if (!result) return;
    fill(place, result.notes.map((text) => note("", text)), h("div", {}, result.summary),
      result.corner && h(".etvk-faint.etvk-mono", {}, name + result.corner),
      h(".wb-scroll", {}, h("table.wb-values.etvk-mono", {},
        result.rows.map((row) => h("tr", {}, row.map((cell) => h("td", {}, cell)))))));
    place.scrollIntoView({ block: "nearest" });
  }
  const whose = other_runtime ? `as the lab computes them, not ${other_runtime}` : "for the run's example inputs";
  return [h(".etvk-row", {}, button("Show values", load), h("span.etvk-faint", {}, whose)), place];
}

function readerList(bench, { name, readers }) {
  const insert = (reader) => button(reader, () => bench.insertInto([name, reader]), { "aria-label": `Insert before ${reader}` });
  return h(".etvk-row", {}, h("span.etvk-faint", {}, "Insert a node before"), readers.map(insert));
}

function dispatchList(bench, { dispatches, partners }) {
  return [
    heading("Dispatches", partners.length ? `fused with ${partners.join(", ")}` : !dispatches.length && "none"),
    dispatches.map((dispatch) => h(".wb-inline", {},
      h("span.wb-kernel", {}, dispatch.kernel),
      h("span.wb-grow.wb-name.etvk-faint", { title: dispatch.note }, dispatch.note),
      dispatch.traffic && h("span.wb-figure", { title: "Its traffic" }, dispatch.traffic),
      h("span.wb-figure", {}, dispatch.time),
      dispatch.index !== null && button("Shader", () => showShader(bench, dispatch)))),
  ];
}

export function inspectorPanel(bench) {
  const element = h(".wb-stack.wb-inspector");
  /** Each part is given only the data that it shows, so a run's end leaves the forms alone. */
  function part(build) {
    const show = region(element.appendChild(h(".wb-stack")), (data) => data && build(bench, data));
    return (data) => show(data || null);
  }
  const parts = {
    hint: part(() => hint("Click a node or an arrow to inspect it. To connect two nodes, drag the dot under one onto the other.")),
    identity: part(identity),
    readers: part(readerList),
    notes: part((_, notes) => notes.map(({ tone, text }) => note(tone, text))),
    arguments: part(argumentForm),
    declaration: part(declarationForm),
    layout: part(layoutForm),
    stored: part((_, text) => h(".etvk-faint", {}, text)),
    values: part(valuesView),
    dispatches: part(dispatchList),
  };
  let shownName;
  bench.watch(["inspector", "values", "controls"], (selected, values, settings) => {
    const { name, kind, place, fields, declared, results, notes, dispatches, partners } = selected;
    const { stored, ...value } = selected.value ?? {};
    if (name !== shownName) element.parentElement?.scrollTo(0, 0);
    shownName = name;
    parts.hint(name === undefined);
    parts.identity(name !== undefined && { name, kind, place });
    parts.readers(value.tensor && value.readers.length && { name: value.name, readers: value.readers });
    parts.notes(notes);
    parts.arguments(fields && { name, fields, values });
    parts.declaration(declared && { name, declared });
    parts.layout(selected.value && { value, results });
    parts.stored(stored);
    parts.values(selected.value && { name: value.name, other_runtime: value.other_runtime, settings, stored, notes });
    parts.dispatches(dispatches && { dispatches, partners });
  });
  return element;
}
