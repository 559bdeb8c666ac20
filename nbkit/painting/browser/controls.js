// The buttons, sliders and lines of text around the image. Text is only ever set as text.

const SIZES = [1, 2, 3, 4, 5, 7, 9, 12, 15, 20, 25, 32, 40, 50, 64, 80, 100, 128, 160, 200, 256];
const ICONS = {
  Brush: "M14 2 7 9M7 9c-3-1-2 4-5 4 3 2 7 0 5-4",
  Eraser: "M6 14 2 10l7-8 5 5-6 7h6M5 7l5 5",
  Pan: "M8 1v14M1 8h14M6 3l2-2 2 2M6 13l2 2 2-2M3 6 1 8l2 2M13 6l2 2-2 2",
  Undo: "M5 2 2 5l3 3M2 5h8a4 4 0 0 1 0 8H6",
  Redo: "M11 2l3 3-3 3M14 5H6a4 4 0 0 0 0 8h4",
  "Zoom out": "M11 11l4 4M4.5 7h5M7 2a5 5 0 1 0 .01 0",
  "Zoom in": "M11 11l4 4M4.5 7h5M7 4.5v5M7 2a5 5 0 1 0 .01 0",
  Fit: "M2 6V2h4M10 2h4v4M14 10v4h-4M6 14H2v-4",
};

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  for (const child of children) made.append(child);
  return made;
}

function icon(name) {
  const [svg, path] = ["svg", "path"].map((tag) =>
    document.createElementNS("http://www.w3.org/2000/svg", tag),
  );
  svg.setAttribute("viewBox", "0 0 16 16");
  path.setAttribute("d", ICONS[name]);
  svg.append(path);
  return svg;
}

// Returns the rows above and below the image, and a function that has them show the present state.
function makeControls(painting) {
  const { classes, channels, stacks } = painting.setup;
  const updates = [];
  // `state` gives the properties that change.
  const live = (made, state) => {
    updates.push(() => {
      for (const [name, value] of Object.entries(state())) {
        if (`${made[name]}` !== `${value}`) made[name] = value;
      }
    });
    return made;
  };
  const row = (...parts) => element("div", { className: "nbkit-paint-row" }, ...parts);
  const group = (...parts) => element("span", { className: "nbkit-paint-group" }, ...parts);
  const text = (content) => live(element("span"), () => ({ textContent: content() }));
  const button = (name, title, onclick, state = () => ({})) => {
    const made = element("button", { type: "button", title, onclick });
    made.append(...(name in ICONS ? [icon(name)] : [name]));
    if (name in ICONS) made.setAttribute("aria-label", name);
    return live(made, state);
  };
  const slider = (name, [min, max, step], change, state) => {
    const input = element("input", { type: "range", min, max, step });
    input.setAttribute("aria-label", name);
    input.oninput = () => change(input.valueAsNumber);
    return live(input, state);
  };
  const menu = (name, options, change, state) => {
    const select = element("select", { title: name, onchange: () => change(select.selectedIndex) });
    select.setAttribute("aria-label", name);
    for (const option of options) select.append(new Option(option));
    return live(select, state);
  };
  const tool = (name, key) =>
    button(
      name,
      `${name} (${key})`,
      () => painting.choose({ tool: name.toLowerCase() }),
      () => ({
        ariaPressed: `${painting.tool === name.toLowerCase()}`,
      }),
    );
  const layer = (name, key, shows, opacity) => {
    const box = element("input", { type: "checkbox" });
    box.onchange = () => painting.choose({ [shows]: box.checked });
    live(box, () => ({ checked: painting[shows] }));
    const change = (value) => painting.choose({ [opacity]: value, [shows]: true });
    return group(
      element("label", { title: `Show or hide (${key})` }, box, name),
      slider(`Opacity of the ${name}`, [0, 1, 0.05], change, () => ({ value: painting[opacity] })),
    );
  };
  const history = (name, keys) => {
    const kind = name.toLowerCase();
    return button(
      name,
      `${name} (${keys})`,
      () => painting.edit({ kind }),
      () => ({
        disabled: !painting.status[kind] && !painting.outbox.edits.length,
      }),
    );
  };
  const job = (name, title, kind, state = () => ({})) =>
    button(
      name,
      title,
      () => painting.start(kind),
      () => ({
        disabled: Boolean(painting.job),
        ...state(),
      }),
    );

  const classButtons = classes.map(({ name, colour }, value) => {
    const swatch = element("i");
    swatch.style.background = colour;
    const made = element("button", { type: "button" }, swatch, element("span", {}, name));
    made.title = value < 9 ? `${name} (${value + 1})` : name;
    made.onclick = () => painting.chooseClass(value);
    return live(made, () => ({ ariaPressed: `${painting.value === value}` }));
  });
  const size = slider(
    "Brush size",
    [0, SIZES.length - 1, 1],
    (at) => painting.choose({ size: SIZES[at] }),
    () => ({
      value: SIZES.indexOf(painting.size),
    }),
  );
  const slice = slider(
    "Slice",
    [0, 0, 1],
    (at) => painting.open(painting.stack, at),
    () => ({
      max: painting.shape.count - 1,
      value: painting.slice,
    }),
  );
  const slices = group(
    "slice",
    slice,
    text(() => `${painting.slice}`),
  );
  slices.classList.add("nbkit-paint-wide");
  // Contrast is counted from 0 to 1 over the automatic range, so it suits the next image too.
  const setBlack = (black) =>
    painting.choose({ black, white: Math.max(painting.white, black + 0.02) });
  const setWhite = (white) =>
    painting.choose({ white, black: Math.min(painting.black, white - 0.02) });
  const limits = () => {
    const [low, high] = painting.status.limits ?? [];
    const shown = (share) => Number((low + share * (high - low)).toPrecision(4));
    return low === undefined ? "" : `${shown(painting.black)} to ${shown(painting.white)}`;
  };

  const above = [
    row(
      element("span", { className: "nbkit-paint-classes" }, ...classButtons),
      job("Next", "Go to where the model is least sure (N)", "next"),
    ),
    row(
      group(tool("Brush", "B"), tool("Eraser", "E"), tool("Pan", "H, or hold Space")),
      group(
        element("span", { title: "[ and ]" }, "size"),
        size,
        text(() => `${painting.size}`),
      ),
      group(history("Undo", "Ctrl+Z"), history("Redo", "Ctrl+Shift+Z")),
      group(
        button("Zoom out", "Zoom out (-)", () => painting.zoomBy(Math.SQRT1_2)),
        button("Zoom in", "Zoom in (+)", () => painting.zoomBy(Math.SQRT2)),
        button("Fit", "Show the whole image (0)", () => painting.move(() => painting.camera.fit())),
      ),
    ),
  ];
  const state = live(element("span", { className: "nbkit-paint-state" }), () => ({
    textContent:
      { next: "Searching…", save: "Saving…" }[painting.job?.kind] ?? painting.status.text,
  }));
  const unsaved = element(
    "span",
    { className: "nbkit-paint-unsaved", title: "With directory=, a run saves each stroke at once." },
    "Not saved: a restart loses your strokes.",
  );
  const below = [
    row(
      menu(
        "Image",
        stacks.map(({ name }) => name),
        (at) => painting.open(at),
        () => ({
          selectedIndex: painting.stack,
        }),
      ),
      live(slices, () => ({ hidden: painting.shape.count < 2 })),
    ),
    row(
      layer("prediction", "V", "showsPrediction", "predictionOpacity"),
      layer("labels", "L", "showsLabels", "labelsOpacity"),
      menu(
        "Channel",
        ["all channels", ...channels],
        (at) => painting.choose({ channel: at ? at - 1 : null }),
        () => ({
          hidden: channels.length < 2,
        }),
      ),
      group(
        "black",
        slider("Black", [-1, 1, 0.01], setBlack, () => ({ value: painting.black })),
        "white",
        slider(
          "White",
          [-4, 4, 0.05],
          (at) => setWhite(2 ** at),
          () => ({
            value: Math.log2(painting.white),
          }),
        ),
        button("Auto", "Automatic contrast", () => painting.choose({ black: 0, white: 1 })),
        text(limits),
      ),
    ),
    row(
      state,
      live(unsaved, () => ({ hidden: !painting.status.unsaved })),
      job("Start", "Learn the labels now", "resume", () => ({ hidden: !painting.status.start })),
      job("Pause", "Stop learning for now", "pause", () => ({ hidden: !painting.status.pause })),
      job("Resume", "Go on learning", "resume", () => ({ hidden: !painting.status.resume })),
      job("Save labels", "Write the labels as mask files", "save"),
    ),
    live(element("div", { className: "nbkit-paint-note", role: "status" }), () => ({
      textContent: painting.note,
    })),
  ];
  return { above, below, update: () => updates.forEach((update) => update()) };
}
