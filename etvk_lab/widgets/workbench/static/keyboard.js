// Shares the keyboard with JupyterLab, which treats keys within a cell's output as commands.

function isUndo(event) {
  return (event.ctrlKey || event.metaKey) && event.key.toLowerCase() === "z";
}

/** A button that vanishes or is disabled would take the focus, and so the keys, away with it. */
function keepFocus({ root, disposers }) {
  let focused = null;
  root.addEventListener("focusin", ({ target }) => (focused = target));
  const leave = ({ target }) => root.contains(target) || (focused = null);
  const observer = new MutationObserver(() => {
    const isLost = focused && (focused.disabled || !focused.offsetParent);
    if (isLost && [focused, document.body].includes(document.activeElement)) root.focus({ preventScroll: true });
  });
  observer.observe(root, { subtree: true, childList: true, attributeFilter: ["hidden", "disabled"] });
  for (const event of ["focusin", "pointerdown"]) {
    window.addEventListener(event, leave, true);
    disposers.push(() => window.removeEventListener(event, leave, true));
  }
  disposers.push(() => observer.disconnect());
}

export function keyboard(bench) {
  keepFocus(bench);
  // JupyterLab keeps Ctrl+S, Shift+Enter and their like. It must not see arrows, or "d d".
  function claim(event) {
    if (!bench.root.contains(event.target)) return;
    const isCommand = event.ctrlKey || event.metaKey || (event.shiftKey && event.key === "Enter");
    event.target.toggleAttribute("data-lm-suppress-shortcuts", !isCommand || isUndo(event));
  }
  window.addEventListener("keydown", claim, true);
  bench.disposers.push(() => window.removeEventListener("keydown", claim, true));

  bench.root.addEventListener("keydown", (event) => {
    const { target } = event;
    if (event.defaultPrevented) return;
    const isTyping = target.matches("input[type=text]") && target.value !== target.dataset.start;
    if (isUndo(event) && !isTyping && !target.matches(".wb-cover *")) {
      event.preventDefault();
      bench.ask(event.shiftKey ? "redo" : "undo");
    } else if (event.key === "Enter" && target.matches("input")) {
      // JupyterLab cancels what Enter would do in a cell, so that is done here.
      event.preventDefault();
      target.form?.requestSubmit();
      target.blur();
      target.focus();
    }
  });
}
