// Pans and zooms a drawing within a frame.

const SMALLEST_READABLE = 0.62;
const INSET = { top: 2, side: 4, bottom: 2 };

export function viewport(frame, sheet) {
  let [x, y, scale] = [0, 0, 1];
  let untouched = true;
  const apply = () => (sheet.style.transform = `translate(${x}px, ${y}px) scale(${scale})`);

  /** The whole drawing if `whole` or if that can be read, and otherwise its top. */
  function fit(whole) {
    const svg = sheet.firstElementChild;
    if (!svg || !frame.clientWidth) return;
    const [width, height] = [svg.width.baseVal.value, svg.height.baseVal.value];
    const room = [frame.clientWidth - 2 * INSET.side, frame.clientHeight - INSET.top - INSET.bottom];
    scale = Math.min(room[0] / width, room[1] / height, 1.25);
    if (!whole && scale < SMALLEST_READABLE) scale = Math.min(Math.max(room[0] / width, SMALLEST_READABLE), 1);
    x = (frame.clientWidth - width * scale) / 2;
    y = INSET.top + Math.max((room[1] - height * scale) / 2, 0);
    untouched = !whole;
    apply();
  }

  function zoom(factor, aboutX = frame.clientWidth / 2, aboutY = frame.clientHeight / 2) {
    const ratio = Math.min(Math.max(scale * factor, 0.01), 4) / scale;
    [x, y, scale] = [aboutX + (x - aboutX) * ratio, aboutY + (y - aboutY) * ratio, scale * ratio];
    untouched = false;
    apply();
  }

  function pan(right, down) {
    [x, y, untouched] = [x + right, y + down, false];
    apply();
  }

  function reveal(element) {
    if (scale < SMALLEST_READABLE / 2) zoom(0.9 / scale);
    const [box, view] = [element.getBoundingClientRect(), frame.getBoundingClientRect()];
    const inside = box.left >= view.left && box.right <= view.right
      && box.top >= view.top + INSET.top && box.bottom <= view.bottom - INSET.bottom;
    if (inside) return;
    pan((view.left + view.right - box.left - box.right) / 2, (view.top + view.bottom - box.top - box.bottom) / 2);
  }

  frame.addEventListener("wheel", (event) => {
    const zooming = event.ctrlKey || event.metaKey;
    // Until the canvas is clicked, the wheel belongs to the notebook.
    if (!zooming && (untouched || document.activeElement !== frame)) return;
    event.preventDefault();
    const view = frame.getBoundingClientRect();
    const factor = Math.exp(-Math.max(Math.min(event.deltaY, 25), -25) / 100);
    if (zooming) zoom(factor, event.clientX - view.left, event.clientY - view.top);
    else pan(-event.deltaX, -event.deltaY);
  }, { passive: false });

  const refit = () => untouched && fit(false);
  const observer = new ResizeObserver(refit);
  observer.observe(frame);
  return { fit, refit, zoom, pan, reveal, dispose: () => observer.disconnect() };
}
