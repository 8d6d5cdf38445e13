// Small builders. Text only ever enters the page as text nodes and attributes.

/** An element, as in h("button.etvk-primary", { onclick }, "Run"). Falsy children are left out. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag || "div");
  element.classList.add(...classes.filter(Boolean));
  fill(element, ...children);
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value ?? null);
    else if (name === "value" || typeof value === "boolean") element[name] = value;
    else if (value != null) element.setAttribute(name, value);
  }
  return element;
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
}

/** Rebuilds an element only when its data changes, so that typing and scrolling survive updates. */
export function region(element, build) {
  let last;
  return (data) => {
    const text = JSON.stringify(data ?? null);
    if (text === last) return;
    last = text;
    const focused = element.contains(document.activeElement) && document.activeElement.dataset.key;
    fill(element, build(data));
    if (focused) element.querySelector(`[data-key="${CSS.escape(focused)}"]`)?.focus();
  };
}

export function button(label, onclick, properties = {}) {
  const kind = properties.primary ? "button.etvk-primary" : "button";
  return h(kind, { type: "button", onclick, ...properties }, label);
}

/** `choices` are values, or pairs of a value and its label. */
function pairs(choices) {
  return choices.map((choice) => (Array.isArray(choice) ? choice : [choice, String(choice)]));
}

export function segments(label, choices, chosen, onchoose) {
  const all = pairs(choices);
  if (!all.some(([value]) => value === chosen)) all.push([chosen, String(chosen)]);
  return h(".etvk-segments", { role: "group", "aria-label": label },
    all.map(([value, text]) => button(text, () => onchoose(value), {
      "aria-pressed": String(value === chosen),
      "data-key": `${label} ${value}`,
    })));
}

export function menu(label, choices, chosen, onchoose) {
  const onchange = (event) => onchoose?.(event.target.value);
  return h("select", { "aria-label": label, "data-key": label, value: chosen, onchange },
    pairs(choices).map(([value, text]) => h("option", { value }, text)));
}

export function textBox(label, value, properties = {}) {
  const plain = { type: "text", spellcheck: false, autocomplete: "off" };
  return h("input", { ...plain, "aria-label": label, "data-key": label, "data-start": value, value, ...properties });
}

export function note(tone, ...children) {
  return h(`.etvk-note.${tone}`, { role: tone === "bad" ? "alert" : "status" }, children);
}

export function hint(text) {
  return h(".wb-hint.etvk-faint", {}, text);
}

export function heading(title, remark) {
  return h(".wb-heading", {}, h("b", {}, title), remark && h("span.etvk-faint", {}, remark));
}

export function formRow(label, ...controls) {
  return h(".wb-form-row", {},
    h("span.wb-name", { title: label }, label), h(".wb-controls-of-row", {}, controls));
}

/** A form that Enter submits. */
export function form(onsubmit, ...children) {
  const submit = (event) => {
    event.preventDefault();
    onsubmit();
  };
  return h("form.wb-stack", { onsubmit: submit }, children);
}
