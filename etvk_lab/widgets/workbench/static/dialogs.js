// Sheets that cover the widget: code, and the opening and saving of files.

import { button, fill, form, h, note, textBox } from "../../dom.js";

const TOKENS = new RegExp([
  /(\/\/ .*|# .*)/,
  /("[^"\n]*"|(?<![\w.])\d[\d.]*(?:e-?\d+)?[uf]?\b)/,
  /(^#\w+|\b(?:import|as|if|else|for|while|return|const|void|layout|shared|uniform|u?int|float|bool|[iub]?vec[234])\b)/,
].map((pattern) => pattern.source).join("|"), "gm");

function highlighted(code) {
  // Splitting on three groups gives plain text, then a slot for each group, and so on.
  const kinds = [null, "comment", "literal", "keyword"];
  return code.split(TOKENS).map((text, n) => (text && n % 4 ? h(`span.${kinds[n % 4]}`, {}, text) : text));
}

export function openSheet(bench, title, size, actions, ...body) {
  const opener = document.activeElement;
  const close = () => {
    cover.remove();
    opener?.focus({ preventScroll: true });
  };
  const sheet = h(`.wb-sheet.etvk-card.${size}`, { role: "dialog", "aria-label": title, tabindex: -1 },
    h(".etvk-row", {}, h("b.wb-grow", {}, title), actions, button("Close", close)), body);
  const cover = h(".wb-cover", {
    onclick: (event) => event.target === cover && close(),
    onkeydown: (event) => event.key === "Escape" && close(),
  }, sheet);
  bench.root.append(cover);
  (sheet.querySelector("input") ?? sheet).focus({ preventScroll: true });
  return close;
}

export function showCode(bench, title, code, copyAtOnce = false, actions = {}, remark = null) {
  const listing = h("pre.wb-code.etvk-mono", { tabindex: 0 }, highlighted(code));
  const outcome = h("span.etvk-faint", { role: "status" });
  async function copy() {
    try {
      await navigator.clipboard.writeText(code);
      fill(outcome, "Copied to the clipboard");
    } catch {
      getSelection().selectAllChildren(listing);
      fill(outcome, "The browser withholds the clipboard. Press Ctrl+C.");
    }
  }
  // An action gives true when the sheet has served its purpose.
  const own = Object.entries(actions).map(([label, act]) => button(label, async () => (await act(outcome)) && close()));
  const close = openSheet(bench, title, "large", [outcome, ...own, button("Copy", copy)], remark, listing);
  // A shader starts with generated declarations. What its author wrote is near `main`.
  const main = code.indexOf("\nvoid main");
  const lines = (text) => text.split("\n").length;
  if (main > 0) listing.scrollTop = (listing.scrollHeight * lines(code.slice(0, main))) / lines(code) - 130;
  if (copyAtOnce) copy();
}

export async function showShader(bench, { index, kernel }) {
  const { result } = await bench.ask("shader", { index });
  async function edit(message) {
    const { result: file } = await bench.ask("edit_shader", { index }, message);
    if (!file) return false;
    bench.say("good", `The Workbench now compiles ${file}. Edit and save it, then come back here.`);
    setTimeout(() => bench.openFile(file)); // after the sheet has given the focus back
    return true;
  }
  async function showAssembly(message) {
    const { result: listing } = await bench.ask("assembly", { index }, message);
    if (listing) showCode(bench, `${kernel}, as the driver made it`, listing);
  }
  if (!result) return;
  const { result: numbers, error } = await bench.ask("statistics", { index }, h("div"));
  const figures = h(".wb-statistics.etvk-faint", {}, error,
    Object.entries(numbers ?? {}).map(([name, number]) => h("span", {}, `${name} `, h("b", {}, number.toLocaleString("en")))));
  const actions = { ...(numbers && { Assembly: showAssembly }), "Edit a copy": edit };
  const showCompiled = (remark) => showCode(bench, `${kernel}, as compiled`, result, false, actions, [figures.cloneNode(true), remark]);
  const { result: annotated } = await bench.ask("annotated", { index });
  if (!annotated) return showCompiled(h(".etvk-faint", {}, "Once traffic is counted, this opens with each line's figures."));
  const [lines, outcome] = [h(".wb-code.wb-annotated.etvk-mono", { tabindex: 0 }), h("span.etvk-faint", { role: "status" })];
  lines.innerHTML = annotated.html; // Python escapes all the text in it
  const own = Object.entries(actions).map(([label, act]) => button(label, async () => (await act(outcome)) && close()));
  own.unshift(button("As compiled", () => (close(), showCompiled())));
  const close = openSheet(bench, `${kernel}, with each line's traffic`, "large", [outcome, ...own],
    figures, h(".etvk-faint", {}, annotated.note), lines);
  lines.scrollTop = (lines.querySelector("td:first-child:not(:empty)")?.offsetTop ?? 0) - 60;
}

/** A box for a path, above the files of the folder that it names. */
function fileChooser(bench, start, message, onpick, extra = null) {
  const path = textBox("Path", start, { placeholder: "A path, from the notebook's folder" });
  const list = h(".wb-files");
  const folder = () => path.value.slice(0, path.value.lastIndexOf("/") + 1);
  function enter(name) {
    const parent = folder().match(/^(.*\/|)(?!\.\.\/|~\/)[^/]+\/$/);
    path.value = name === ".." && parent ? parent[1] : `${folder()}${name}/`;
    refresh();
  }
  async function refresh() {
    const { result } = await bench.ask("files", { folder: folder() || "." }, message);
    const entries = [...(result ?? []), { name: "..", folder: true }];
    fill(list, extra, entries.map((entry) => entry.folder
      ? button(`${entry.name}/`, () => enter(entry.name), { class: "etvk-faint" })
      : button(entry.name, () => onpick(folder() + entry.name))));
  }
  path.oninput = () => (path.value.endsWith("/") || !path.value) && refresh();
  refresh();
  return { path, list };
}

export function showOpen(bench) {
  const message = h("div");
  const data = textBox("Weights file", "", { placeholder: "For a .pte with separate weights: its .ptd" });
  const pick = (picked) => ((picked.endsWith(".ptd") ? data : path).value = picked);
  const showExamples = () => fill(list, bench.get("catalogue").examples.map((each) => button(each.name, () => pick(each.path))));
  const { path, list } = fileChooser(bench, "", message, pick, button("The lab's examples…", showExamples));
  async function submit(delegate = null) {
    fill(message, note("", "Opening… ", button("Cancel", () => bench.ask("cancel"))));
    const { error, result: delegates } = await bench.ask("open", { path: path.value, data: data.value, delegate }, message);
    if (delegates) {
      fill(message, note("", "This file mixes Vulkan with other back ends. Open one of its Vulkan delegates:"));
      fill(list, delegates.map((ops, n) => button([h("b", {}, `Delegate ${n}`), h("span.wb-name", {}, ops)], () => submit(n))));
    }
    if (error || delegates) return;
    if (path.value.endsWith(".etvk")) bench.path = path.value;
    close();
  }
  const go = button("Open", null, { type: "submit", primary: true });
  const close = openSheet(bench, "Open an .etvk, .pte or .pt2 file, or an ETDump", "small", [],
    form(submit, h(".wb-inline", {}, path, go), data, message, list));
}

/** `cure` is a row of the workarounds, which only a .pte can hold. */
export function showSave(bench, cure = null) {
  const message = h("div");
  const { path, list } = fileChooser(bench, cure === null ? bench.path : "model.pte", message, (picked) => (path.value = picked));
  async function submit(target, overwrite) {
    fill(message, note("", "Saving…"));
    const { result } = await bench.ask("save", { path: target, overwrite, cure }, message);
    if (result?.exists) {
      const replace = button("Replace it", () => submit(result.path, true));
      fill(message, note("warning", `${result.path} exists. `, replace));
    } else if (result?.path.endsWith(".pte")) {
      bench.say(result.notes.length ? "warning" : "good", [`Exported ${result.path}.`, ...result.notes].join("\n"));
      close();
    } else if (result) {
      bench.path = result.path;
      bench.say("good", `Saved ${result.path}, with its weights and options.`);
      close();
    }
  }
  const go = button("Save", null, { type: "submit", primary: true });
  const asPte = () => submit(path.value.replace(/(\.etvk|\.pte)?$/, ".pte"), false);
  const exportIt = button("Save as .pte", asPte, { title: "Export it for ExecuTorch, with these options" });
  const close = openSheet(bench, cure === null ? "Save the graph and its options" : "Export with this workaround", "small", [],
    form(cure === null ? () => submit(path.value, false) : asPte, h(".wb-inline", {}, path, cure === null && go, exportIt), message, list));
}
