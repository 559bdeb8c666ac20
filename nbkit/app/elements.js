// The parts of the page that are made from the server's state. Text is never parsed as HTML.

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children.flat().filter(Boolean));
  return made;
}

export const paragraph = (text, className = "") => text && element("p", { className }, text);
export const problem = (text) => text && element("p", { className: "problem", role: "alert" }, text);
export const notes = (texts = []) => texts.map((text) => paragraph(text, "note"));

const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));

function files(reasons, count, what) {
  if (!count) return null;
  const more = count > reasons.length && paragraph(`And ${count - reasons.length} more.`);
  return element(
    "details",
    { open: count <= 5 },
    element("summary", {}, `${count} ${count === 1 ? "file" : "files"} ${what}`),
    element("table", {}, reasons.map((cells) => row("td", cells))),
    more,
  );
}

export function images(state) {
  if (state.working) return [paragraph("Reading the folder…", "faint")];
  const fact = ([name, value]) => element("div", {}, element("dt", {}, name), element("dd", {}, value));
  const thumbnail = (_, index) =>
    element("img", { src: `/pictures/images/0/${index}?${state.serial}`, alt: "One of the images" });
  return [
    problem(state.problem),
    element("dl", {}, (state.facts ?? []).map(fact)),
    element("div", { className: "thumbnails" }, Array.from({ length: state.thumbnails }, thumbnail)),
    notes(state.notes),
    files(state.left_out, state.left_out_count, "left out"),
  ];
}

/** `chosen` holds the answers that the selected run was given, if it learns from these masks. */
export function partners([state, chosen]) {
  if (state.working) return [paragraph("Reading the folder…", "faint")];
  if (!state.values?.length) return [problem(state.problem), paragraph(state.text), notes(state.notes)];
  const percent = (share) => (share < 0.001 ? "under 0.1" : (100 * share).toFixed(1));
  const described = state.values.map(([value, name, share]) => [value, `${name} (${percent(share)}%)`]);
  const ignore = "ignore" in chosen ? chosen.ignore : state.ignore;
  const option = ([value, text]) =>
    element("option", { value, selected: value === ignore }, `Those with the value ${text}`);
  const all = element("option", { value: "", selected: ignore === null }, "None: every value is a class");
  const listed = described.slice(0, 12).map(([, text]) => text).join(", ") + (described[12] ? ", …" : "");
  const open = state.ignore === "auto" && element("option", { value: "auto" }, "Choose…");
  const choice = element("select", { id: "ignore" }, open, all, described.map(option));
  const meaning = ([value, text]) =>
    element("option", value === state.blank ? { value: "auto" } : { value }, text);
  const meanings = { unlabelled: "Were not drawn on", background: "Show only background" };
  const blanks = element("select", { id: "blank" }, Object.entries(meanings).map(meaning));
  blanks.value = chosen.blank in meanings && chosen.blank !== state.blank ? chosen.blank : "auto";
  const blank = element("label", {}, "Blank masks", blanks);
  const confirmation = element("input", { id: "classes", type: "checkbox", checked: Boolean(chosen.classes) });
  return [
    paragraph(`${state.text} They hold the values ${listed}.`),
    notes(state.notes),
    element("div", { className: "row" }, element("label", {}, "Unlabelled pixels", choice), state.blank && blank),
    state.asks_classes && element("p", {}, element("label", {}, confirmation, " Each value is a kind of region")),
    paragraph("If you only scribbled, choose the value of all the rest, which is usually 0.", "faint"),
  ];
}

/** The name of a class, which has a `value` if it is in the masks. `shown` is how that is written. */
export function classField({ value = null, name = "", was = null }, position, shown) {
  const input = element("input", { value: name, maxLength: 60, field: { value, was } });
  return element("label", {}, value === null ? `Class ${position + 1}` : `Value ${shown}`, input);
}

export function progress({ text, share, problem: trouble, notes: texts }) {
  const bar = share !== undefined && share < 1 && element("progress", { value: share });
  return [text && element("p", { role: "status" }, text), bar, problem(trouble), notes(texts)];
}

const swatch = (colour) => element("span", { className: "swatch", style: `background: ${colour}` });
export const legend = (entries) => [
  entries.length > 0 && "In these examples: ",
  entries.map(([colour, text]) => element("span", {}, swatch(colour), text)),
];

export function verdict(state) {
  if (!state) return [];
  const className = state.good ? "good" : state.good === false ? "problem" : "note";
  const name = ({ name, colour }) => [colour && swatch(colour), name];
  const headings = ["Class", ...state.columns];
  const classes = state.table.map((each) => row("td", [name(each), ...each.scores]));
  return [
    element("p", { className }, element("strong", {}, state.headline), ` ${state.text}`),
    classes.length > 0 && element("table", {}, row("th", headings), classes),
  ];
}

export function comparison([headings, names]) {
  const figure = (text) =>
    element("figure", {}, element("figcaption", {}, text), element("img", { alt: text }));
  return (names ?? []).flatMap((name) => [
    element("div", { className: "pictures" }, headings.map(figure)),
    paragraph(`From ${name}`, "faint"),
  ]);
}

export function result(state, ask) {
  const button = (text, action) =>
    element("button", { onclick: (event) => ask(action, { name: state.id }, event.target) }, text);
  const actions = {
    working: () => button("Stop", "stop_applying"),
    unfinished: () => button("Finish these results", "go_on_applying"),
    failed: () => button("Try again", "go_on_applying"),
    done: () => element("a", { className: "button main", href: `/results/${state.id}.zip` }, "Download"),
  };
  const figure = (text, column) =>
    element(
      "figure",
      {},
      element("figcaption", {}, text),
      element("img", { src: `/pictures/results-${state.id}/0/${column}`, alt: text }),
    );
  const doubt = state.verdict && !state.verdict.good && state.state !== "failed";
  return [
    element("h3", {}, state.title),
    paragraph(`Model: ${state.model}`, "faint"),
    element("div", { className: "progress" }),
    doubt && paragraph(state.verdict.headline, state.verdict.good === null ? "note" : "problem"),
    state.pictures.length > 0 && element("div", { className: "thumbnails" }, state.pictures.map(figure)),
    files(state.failed, state.failed_count, "failed"),
    state.state === "done" && paragraph(`They are in ${state.path}`),
    element("div", { className: "row" }, actions[state.state]()),
  ];
}
