// Turns a mouse, a pen, fingers and keys into calls of a `Painting`.

const PALM_MS = 700; // Touches count for nothing until the pen has been away for so long.
const PEN_ERASER = 32;

let hasPen = false;

// A mouse or a pen paints, and two fingers pan and pinch. One finger paints until a pen has been
// seen, and pans from then on, so that the hand that holds the pen never paints.
function followPointers(painting, surface, signal) {
  const { camera, stage } = painting;
  const on = (name, handler) => surface.addEventListener(name, handler, { signal, passive: false });
  const fingers = new Map();
  let held = null; // The id of the pointer that is down, and the image's point that it drags.
  const isFingerPainting = () => fingers.has(held?.id);
  const cancel = () => {
    held = null;
    painting.cancel();
  };
  let penAt = -Infinity;

  const grip = () => {
    const [a, b = a] = fingers.values();
    const middle = [(a[0] + b[0]) / 2, (a[1] + b[1]) / 2];
    return [middle, Math.hypot(a[0] - b[0], a[1] - b[1]) || 1];
  };
  const isPalm = (event) => {
    if (event.pointerType === "pen") {
      [hasPen, penAt] = [true, event.timeStamp];
      if (isFingerPainting()) cancel();
    }
    const isBusy = (held !== null && !isFingerPainting()) || event.timeStamp - penAt < PALM_MS;
    if (isBusy) fingers.clear();
    return isBusy && event.pointerType === "touch";
  };

  on("pointerdown", (event) => {
    event.preventDefault();
    if (isPalm(event)) return;
    if (isFingerPainting()) cancel();
    if (held) return;
    surface.focus({ preventScroll: true });
    surface.setPointerCapture(event.pointerId);
    const point = stage.pointOf(event);
    if (stage.onMap(point)) return painting.move(() => camera.lookAt(stage.onMap(point)));
    if (event.pointerType === "touch") {
      fingers.set(event.pointerId, point);
      if (hasPen || painting.pans || fingers.size > 1) return;
    }
    const erases = Boolean(event.buttons & PEN_ERASER);
    const pans = painting.pans || (event.button > 0 && !erases);
    held = { id: event.pointerId, dragged: pans ? camera.toImage(point) : null };
    if (!pans) painting.begin(camera.toImage(point), erases, event.shiftKey);
  });

  on("pointermove", (event) => {
    if (isPalm(event)) return;
    const point = stage.pointOf(event);
    if (fingers.has(event.pointerId) && isFingerPainting()) fingers.set(event.pointerId, point);
    else if (fingers.has(event.pointerId)) {
      const [before, spread] = grip();
      fingers.set(event.pointerId, point);
      const [after, wider] = grip();
      painting.move(() =>
        camera.hold(camera.toImage(before), after, (camera.zoom * wider) / spread),
      );
    }
    if (event.pointerType !== "touch") painting.hover(point);
    if (held?.id !== event.pointerId) return;
    if (held.dragged) return painting.move(() => camera.hold(held.dragged, point));
    const events = [...(event.getCoalescedEvents?.() ?? []), event];
    painting.extend(events.map((each) => camera.toImage(stage.pointOf(each))));
  });

  const release = (event) => {
    isPalm(event);
    fingers.delete(event.pointerId);
    if (held?.id !== event.pointerId) return;
    // The system cancels a touch that it takes for a palm.
    if (event.type === "pointercancel" && event.pointerType === "touch") return cancel();
    held = null;
    if (event.type === "pointerup") painting.extend([camera.toImage(stage.pointOf(event))]);
    painting.finish();
  };
  for (const name of ["pointerup", "pointercancel", "lostpointercapture"]) on(name, release);
  on("pointerleave", (event) => event.pointerType === "touch" || painting.hover(null));

  const keep = (event) => {
    event.preventDefault();
    event.stopPropagation();
  };
  on("contextmenu", keep);
  on("wheel", (event) => {
    keep(event);
    const turn = clamp((event.deltaY || event.deltaX) * (event.deltaMode ? 30 : 1), -300, 300);
    if (event.shiftKey) return painting.stepSlice(Math.sign(turn));
    // A pinch on a touchpad comes as small turns with Ctrl.
    const isPinch = event.ctrlKey && Math.abs(turn) < 50;
    painting.zoomBy(2 ** (-turn / (isPinch ? 70 : 300)), stage.pointOf(event));
  });
}

function shortcutFor(painting, event) {
  const key = event.key.toLowerCase();
  // Some keyboards need AltGr or Option for the brackets.
  const isBracket = event.altKey && "[]".includes(key);
  if ((event.ctrlKey || event.metaKey || event.altKey) && !isBracket) {
    if (event.altKey || !"zy".includes(key)) return null;
    return () => painting.edit({ kind: key === "y" || event.shiftKey ? "redo" : "undo" });
  }
  const action = {
    b: () => painting.choose({ tool: "brush" }),
    e: () => painting.choose({ tool: "eraser" }),
    h: () => painting.choose({ tool: "pan" }),
    " ": () => painting.choose({ isSpaceDown: true }),
    "[": () => painting.stepSize(-1),
    "]": () => painting.stepSize(1),
    "+": () => painting.zoomBy(Math.SQRT2),
    "=": () => painting.zoomBy(Math.SQRT2),
    "-": () => painting.zoomBy(Math.SQRT1_2),
    0: () => painting.move(() => painting.camera.fit()),
    v: () => event.repeat || painting.choose({ showsPrediction: !painting.showsPrediction }),
    l: () => event.repeat || painting.choose({ showsLabels: !painting.showsLabels }),
    n: () => painting.start("next"),
    arrowleft: () => painting.stepSlice(-1),
    arrowright: () => painting.stepSlice(1),
    pageup: () => painting.stepSlice(-1),
    pagedown: () => painting.stepSlice(1),
    arrowup: () => painting.open(painting.stack - 1),
    arrowdown: () => painting.open(painting.stack + 1),
  }[key];
  if (action) return action;
  if (/^[1-9]$/.test(key)) return () => painting.chooseClass(key - 1);
  // In JupyterLab almost any letter is a command, and two d's delete the cell.
  const isCommand = key.length === 1 || (/^(home|end|enter)$/.test(key) && !event.shiftKey);
  return isCommand ? () => {} : null;
}

// Keys count while the panel has the focus, or the pointer is over it and nobody is typing
// elsewhere. They are caught at the window, before JupyterLab's listener on the document.
function followKeys(painting, root, signal) {
  const options = { signal, capture: true };
  const pressed = (event) => {
    const target = event.composedPath()[0];
    const isInside = root.contains(target);
    const isField = target.isContentEditable || target.matches?.("input, textarea, select");
    if (!isInside && (isField || !(painting.pointer || root.matches(":hover")))) return;
    const action = shortcutFor(painting, event);
    if (!action) return;
    event.stopImmediatePropagation();
    const isControl = isInside && target.matches("input, select, button") && !painting.pointer;
    if (isControl && /^(Arrow|Page|Home|End|Enter| )/.test(event.key)) return;
    event.preventDefault();
    action();
  };
  const lifted = (event) => {
    if (!painting.isSpaceDown || (event.type === "keyup" && event.key !== " ")) return;
    event.preventDefault();
    painting.choose({ isSpaceDown: false });
  };
  window.addEventListener("keydown", pressed, options);
  window.addEventListener("keyup", lifted, options);
  window.addEventListener("blur", lifted, { signal });
}
