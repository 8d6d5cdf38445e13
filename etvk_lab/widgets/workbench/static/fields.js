// Form fields for a node's arguments and for declarations. Each has an element and `read()`.

import { fill, formRow, h, menu, textBox } from "../../dom.js";

const NEW_KINDS = ["input", "constant", "state"];

export function dimHint() {
  return h(".wb-remark.etvk-faint", {}, "For a dynamic dim, give it a name and a max in the shape: 1, S<=64, 128.");
}

/** The shape, dtype and contents of an input, a constant or a state. */
export function declarationFields(bench, prefix, start) {
  const { dtypes, fills } = bench.get("catalogue");
  const shape = textBox(`${prefix}shape`, start.shape ?? "", {
    placeholder: "1, S<=64, 128",
    title: "Lengths, with commas between. S<=64 declares a dim S that may be up to 64.",
  });
  const dtype = start.dtype ?? "float32";
  const types = menu(`${prefix}dtype`, [...new Set([...dtypes, dtype])], dtype);
  const contents = menu(`${prefix}contents`, fills, start.fill ?? "random");
  return {
    shape,
    dtype: types,
    contents,
    read: (kind) => ({ kind, shape: shape.value, dtype: types.value, fill: contents.value }),
  };
}

/** A menu of the graph's tensors and of new ones, or a box for any other argument. */
function tensorField(bench, field, onchange) {
  const { parameter } = field;
  const choices = [
    ...(field.optional || field.text === "None" ? [["none:", "None"]] : []),
    ...bench.get("values").filter((v) => v.tensor).map((v) => [`value:${v.name}`, `${v.name}: ${v.type}`]),
    ...NEW_KINDS.map((kind) => [`new:${kind}`, `New ${kind}…`]),
  ];
  const first = field.new ? `new:${field.new.kind}` : field.text === "None" ? "none:" : `value:${field.text}`;
  const declaration = declarationFields(bench, `${parameter} `, field.new ?? {});
  const details = h(".wb-new", {}, declaration.shape, declaration.dtype, declaration.contents);
  const select = menu(parameter, choices, first, () => {
    update();
    if (details.hidden) onchange();
  });
  const update = () => {
    details.hidden = !select.value.startsWith("new:");
    declaration.contents.hidden = select.value !== "new:constant";
  };
  update();
  const chosen = () => select.value.slice(select.value.indexOf(":") + 1);
  return {
    control: select,
    shape: declaration.shape,
    parts: [select, details],
    read: () => (details.hidden ? chosen() || "None" : declaration.read(chosen())),
    connect(name) {
      select.value = `value:${name}`;
      select.dispatchEvent(new Event("change"));
    },
  };
}

function textField(field) {
  const scalar = "a new scalar";
  const box = textBox(field.parameter, field.text ?? "", { placeholder: field.new ? scalar : "None" });
  return {
    control: box,
    parts: [box],
    read: () => (field.new && !box.value ? field.new : box.value),
    connect(name) {
      box.value = name;
      box.dispatchEvent(new Event("input"));
    },
  };
}

/** All of a node's arguments. Those that are at their defaults wait behind a disclosure. */
export function argumentFields(bench, fields, onchange) {
  const made = fields.map((field) => {
    const input = field.tensor ? tensorField(bench, field, onchange) : textField(field);
    const row = formRow(field.parameter, input.parts);
    return { ...field, ...input, row, start: JSON.stringify(input.read()) };
  });
  const rows = (usual) => made.filter((field) => field.usual === usual).map((field) => field.row);
  const usual = made.filter((field) => field.usual).map((field) => field.parameter);
  const element = h(".wb-stack");
  fill(element, rows(false), usual.length && h("details", {},
    h("summary.etvk-faint", {}, `Defaults: ${usual.join(", ")}`), h(".wb-stack", {}, rows(true))));
  const read = (keep) => Object.fromEntries(made.filter(keep).map((f) => [f.parameter, f.read()]));
  const isChanged = (field) => JSON.stringify(field.read()) !== field.start;
  return {
    element,
    fields: made,
    changed: () => read(isChanged),
    given: () => read((field) => !field.usual || isChanged(field)),
  };
}
