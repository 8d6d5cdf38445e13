// What every widget shares: it stands in for its still picture, and knows when its kernel is gone.

import { h } from "./dom.js";

const WIDGET = "application/vnd.jupyter.widget-view+json";
const ENDED = ["restarting", "autorestarting", "starting", "terminating", "dead"];

/** JupyterLab's document, if that is the host. */
export const notebookOf = (model) => model.widget_manager?.context;

function keepStill(model) {
  const data = model.get("_still_data");
  if (!data["text/html"]) return;
  for (const { outputs } of notebookOf(model)?.model.cells ?? []) {
    for (let n = 0; n < outputs?.length; n++) {
      const { "text/html": html = "", [WIDGET]: widget } = outputs.get(n).data;
      const isOld = html.includes(model.get("_still_id")) && html !== data["text/html"];
      if (isOld && !widget) outputs.set(n, { output_type: "display_data", data, metadata: {} });
    }
  }
}

/** Puts a widget's `root` on the page. Returns a function to call when it is taken off. */
export function mount(model, el, root) {
  const still = `.${model.get("_still_id")}`;
  const hideStill = h("style", {}, `${still}, .jp-OutputArea-child:has(${still}) { display: none !important }`);
  const banner = h(".etvk.etvk-note.warning.etvk-ended", { role: "alert", hidden: true },
    "The kernel has stopped or restarted. Run the cell again to use this.");
  el.append(hideStill, banner, root);

  function end() {
    [root.inert, banner.hidden] = [true, false];
  }
  // The host marks a restart that the user asked for. Only the kernel tells of a crash or a shutdown.
  const onLink = () => el.closest(".jupyter-widgets-disconnected") && end();
  const onStatus = (_, status) => ENDED.includes(status) && end();
  const kernel = model.widget_manager?.kernel;
  model.on("comm_live_update", onLink);
  kernel?.statusChanged?.connect(onStatus);
  kernel?.disposed?.connect(end);
  const onStill = () => keepStill(model);
  model.on("change:_still_data", onStill);
  onLink();
  return () => {
    model.off("change:_still_data", onStill);
    model.off("comm_live_update", onLink);
    kernel?.statusChanged?.disconnect(onStatus);
    kernel?.disposed?.disconnect(end);
  };
}

/** Gives a function that runs an update now or, if a button is being pressed, after its click.

Pressing a button ends the typing in a box. If the answer to that rebuilt the button before the
pointer came up, there would be no click. */
export function betweenClicks(root) {
  let waiting = null;
  root.addEventListener("pointerdown", ({ target }) => {
    if (waiting || !target.closest("button:enabled, input[type=checkbox]")) return;
    waiting = new Set();
    const listening = new AbortController();
    function release() {
      listening.abort();
      setTimeout(() => {
        const updates = waiting;
        waiting = null;
        updates.forEach((update) => update());
      });
    }
    for (const event of ["pointerup", "pointercancel", "contextmenu"]) {
      window.addEventListener(event, release, { capture: true, signal: listening.signal });
    }
  });
  return (update) => (waiting ? waiting.add(update) : update());
}
