// The drawn graph: select, connect, search and expand.

import { button, fill, h, menu, region, textBox } from "../../dom.js";
import { viewport } from "./viewport.js";

const DRAG_PIXELS = 4;

function searchBox(bench) {
  const list = h(".wb-popup.wb-matches", { hidden: true, onmousedown: (event) => event.preventDefault() });
  let [matches, place] = [[], -1];
  function go(to) {
    place = (to + matches.length) % matches.length;
    [...list.children].forEach((item, n) => item.classList.toggle("current", n === place));
    list.scrollTop = list.children[place].offsetTop - list.clientHeight / 2;
    bench.select(matches[place].name);
  }
  const box = textBox("Find a node", "", {
    placeholder: "Find a node",
    async oninput() {
      const text = box.value;
      const { result } = await bench.ask("search", { text });
      if (text !== box.value || !result) return;
      [matches, place, list.hidden] = [result, -1, !text];
      fill(list, matches.map(({ name, detail }, n) => button(
        [h("span.wb-name", {}, name), h("span.etvk-faint", {}, detail)],
        () => (go(n), (list.hidden = true)),
        { title: name },
      )), !matches.length && h(".etvk-faint", {}, "Nothing matches."));
    },
    onkeydown(event) {
      const step = { Enter: 1, ArrowDown: 1, ArrowUp: -1 }[event.key];
      if (step) event.preventDefault();
      if (step && matches.length) go(place + step);
      if (event.key === "Escape") list.hidden = true;
    },
    onblur: () => (list.hidden = true),
  });
  return h(".wb-search", {}, box, list);
}

export function legendKey({ colour, kind, text }) {
  const swatch = h(`i.wb-swatch.${kind ?? ""}`, { style: colour && `background: ${colour}` }, kind === "badge" && "⇄");
  return h("span.wb-key", {}, swatch, text);
}

/** Dragging from a port draws a wire, and dropping it on a node connects them. */
function wiring(bench, frame) {
  const wire = h(".wb-wire", { hidden: true });
  const sockets = h(".wb-popup.wb-sockets", { hidden: true, role: "menu" });
  const local = (event) => {
    const view = frame.getBoundingClientRect();
    return [event.clientX - view.left, event.clientY - view.top];
  };
  function stretch(from, to) {
    const [[x0, y0], [x1, y1]] = [local(from), local(to)];
    wire.hidden = false;
    wire.style.width = `${Math.hypot(x1 - x0, y1 - y0)}px`;
    wire.style.transform = `translate(${x0}px, ${y0}px) rotate(${Math.atan2(y1 - y0, x1 - x0)}rad)`;
  }
  async function drop(value, event) {
    wire.hidden = true;
    const node = document.elementFromPoint(event.clientX, event.clientY)?.closest(".box.node")?.dataset.name;
    if (node === undefined) return;
    const { result } = await bench.ask("sockets", { node, value });
    if (!result) return;
    function connect({ parameter, argument }) {
      sockets.hidden = true;
      bench.tell("set_arguments", { node, arguments: { [parameter]: argument } });
    }
    if (result.length === 1) return connect(result[0]);
    fill(sockets, h(".etvk-faint.wb-name", {}, `Connect ${value} as`), result.map((field) => button(
      [h("b", {}, field.label), h("span.etvk-faint.wb-name", {}, field.now)],
      () => connect(field),
      { role: "menuitem" },
    )));
    sockets.hidden = false;
    const [x, y] = local(event);
    sockets.style.left = `${Math.max(Math.min(x, frame.clientWidth - sockets.offsetWidth - 6), 0)}px`;
    sockets.style.top = `${Math.max(Math.min(y, frame.clientHeight - sockets.offsetHeight - 6), 0)}px`;
  }
  return { wire, sockets, stretch, drop };
}

export function canvas(bench) {
  const sheet = h(".wb-drawing");
  const frame = h(".wb-frame", { tabindex: 0, role: "application", "aria-label": "Graph" }, sheet);
  const view = viewport(frame, sheet);
  const wires = wiring(bench, frame);
  bench.disposers.push(view.dispose);

  /** A selector for the wire or output pill that was clicked last, and the request that removes it. */
  let picked = null;
  function pick(target) {
    const part = target.closest(".arrow, .box.output");
    if (!part) return null;
    const { value, name = value, target: node, endsAt = "output" } = part.dataset;
    const quoted = (text) => `"${CSS.escape(text)}"`;
    if (endsAt === "output") {
      const selector = `.box.output[data-name=${quoted(name)}], [data-ends-at=output][data-value=${quoted(name)}]`;
      return { selector, request: ["output", { name, on: false }] };
    }
    const selector = `.arrow[data-value=${quoted(value)}][data-target=${quoted(node)}]`;
    return { selector, request: ["disconnect", { node: endsAt === "state" ? part.dataset.source : node, value }] };
  }

  function highlight(name) {
    for (const element of sheet.querySelectorAll(".selected")) element.classList.remove("selected");
    if (name === undefined) return;
    const quoted = `"${CSS.escape(name)}"`;
    const around = `.box:not(.output, .collapsed)[data-name=${quoted}], [data-source=${quoted}], [data-target=${quoted}]`;
    for (const element of sheet.querySelectorAll(picked?.selector ?? around)) element.classList.add("selected");
  }

  function remove() {
    const { name } = bench.get("inspector");
    if (picked) bench.ask(...picked.request);
    else if (name !== undefined) bench.ask("delete", { name });
  }

  async function click(target) {
    const [box, carrier] = [target.closest(".box"), target.closest(".port, .arrow")];
    if (box?.matches(".collapsed")) return bench.ask("expand", { name: box.dataset.name });
    const value = (carrier ?? box?.querySelector(".port"))?.dataset.value;
    if (value !== undefined && bench.takeValue?.(value)) return;
    picked = pick(target);
    await bench.select(carrier?.dataset.value ?? box?.dataset.name ?? null);
    highlight(bench.get("inspector").name);
  }

  frame.onpointerdown = (start) => {
    if (start.button !== 0) return;
    const port = start.target.closest(".port");
    let [last, dragged] = [start, false];
    wires.sockets.hidden = true;
    frame.setPointerCapture(start.pointerId);
    frame.onpointermove = (event) => {
      dragged ||= Math.hypot(event.clientX - start.clientX, event.clientY - start.clientY) > DRAG_PIXELS;
      if (!dragged) return;
      if (port) wires.stretch(start, event);
      else view.pan(event.clientX - last.clientX, event.clientY - last.clientY);
      last = event;
    };
    frame.onpointerup = frame.onpointercancel = (event) => {
      frame.onpointermove = frame.onpointerup = frame.onpointercancel = null;
      if (!dragged) click(start.target);
      else if (port) wires.drop(port.dataset.value, event);
    };
  };
  frame.onblur = () => {
    picked = null;
    highlight(bench.get("inspector").name);
  };
  frame.onkeydown = (event) => {
    if (["Delete", "Backspace"].includes(event.key) && !event.repeat) remove();
    if (event.key !== "Escape") return;
    wires.sockets.hidden = true;
    bench.select(null);
  };

  const [tools, legend] = [h(".wb-contents"), h(".wb-legend.etvk-faint")];
  const showLegend = region(legend, (keys) => keys.map(legendKey));
  const showTools = region(tools, ({ colouring, collapsible, collapsed }) => [
    menu("Colour by", bench.get("catalogue").colourings.map((c) => [c, c === "plain" ? "No colour" : `Colour: ${c}`]),
      colouring, (chosen) => bench.ask("colour", { colouring: chosen })),
    collapsible && button("Collapse layers", () => bench.ask("collapse", { on: true }).then(() => view.fit(false))),
    collapsible && collapsed && button("Expand all", () => bench.ask("collapse", { on: false })),
  ]);
  const empty = h(".wb-empty.etvk-faint", {}, h("b", {}, "An empty graph"),
    "Pick an op under Add: it brings its own inputs. Or start from a preset.");

  const shown = {};
  bench.watch(["canvas", "inspector"], ({ svg, identity, source, legend: keys, empty: isEmpty, ...rest }, { name }) => {
    if (svg !== shown.svg) {
      // Python escapes every name in the drawing, and an XML parser runs no script.
      fill(sheet, new DOMParser().parseFromString(svg, "image/svg+xml").documentElement);
      if (identity === shown.identity && source === shown.source) view.refit();
      else view.fit(false);
    }
    showTools(rest);
    showLegend(keys);
    empty.hidden = !isEmpty;
    highlight(name);
    const box = sheet.querySelector(".box.selected");
    if (box && (name !== shown.name || svg !== shown.svg)) view.reveal(box);
    Object.assign(shown, { svg, identity, source, name });
  });

  return h(".wb-canvas", {},
    h(".wb-tools", {}, searchBox(bench), tools, h(".wb-grow"),
      button("−", () => view.zoom(1 / 1.3), { "aria-label": "Zoom out", title: "Zoom out (Ctrl+wheel)" }),
      button("+", () => view.zoom(1.3), { "aria-label": "Zoom in", title: "Zoom in (Ctrl+wheel)" }),
      button("Fit", () => view.fit(true))),
    h(".wb-stage", {}, frame, empty, wires.wire, wires.sockets),
    legend);
}
