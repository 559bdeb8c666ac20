// Shows the server's state, and sends it requests. A tab keeps nothing but what is being typed.
import * as make from "/elements.js";
import { mount } from "/painter.js";

const POLL_MILLISECONDS = 600;
const $ = (id) => document.getElementById(id);
const lastData = new WeakMap();
let state = null;
let painter = null;
let wasStarted = false; // By this tab, which then goes to the new run's painter.
let sent = 0;
let shown = 0;
let isRefused = false;
const places = [0.5, 0.5]; // Of the plane that is shown of volumes, from above and from the side.

/** Returns whether `data` is not what it was the last time for this element. */
function changed(target, data) {
  const text = JSON.stringify(data);
  return lastData.get(target) !== text && Boolean(lastData.set(target, text));
}

/** Rebuilds an element only when its data changes, so that clicks and choices in it survive. */
function fill(target, data, build) {
  if (changed(target, data)) target.replaceChildren(...build(data).flat().filter(Boolean));
}

/** Sets a field when its value changes, or what it belongs to. Until then, what is typed stays. */
function follow(input, value, ...owners) {
  if (changed(input, [value, owners])) input[input.type === "checkbox" ? "checked" : "value"] = value;
}

const problemIn = (control) => control.closest("section").querySelector(":scope > .problem");

function post(name, body) {
  const headers = { "X-XSRFToken": document.cookie.match(/\b_xsrf=([^;]*)/)?.[1] };
  return fetch(`/page/${name}`, { method: "POST", headers, body: JSON.stringify(body) }).catch(() => null);
}

/** Sends a request. Any error shows in the section of the control that it came from. */
async function ask(name, body = {}, control = null) {
  const number = ++sent;
  const response = await post(name, body);
  document.querySelector("main").inert = !response?.ok;
  isRefused = response?.status === 403;
  if (!response?.ok) {
    $("connection").textContent = response
      ? "nbkit has been started again. Open the new address that it printed."
      : "nbkit is not running. Start it again as you did before, to go on from what it has saved.";
    return null;
  }
  const reply = await response.json();
  const place = control ? problemIn(control) : $("connection");
  place.textContent = reply.error ?? reply.notice ?? "";
  if (reply.state && number > shown) {
    [state, shown] = [reply.state, number];
    show();
  }
  return reply.result;
}

const chosenTask = () => state.tasks.find(({ name }) => name === document.querySelector("#tasks :checked").value);

/** Shows the choices of each run as it is selected. An entry goes with its folder and its task. */
function showTask() {
  const { id, choices = {} } = state.run ?? {};
  const isOfFolder = choices.folder === state.images.path;
  const first = (!isOfFolder && Object.keys(state.targets).at(-1)) || choices.task || state.tasks[0].name;
  const card = ({ name, title, text }) =>
    make.element(
      "label",
      {},
      make.element("input", {
        type: "radio",
        name: "task",
        value: name,
        checked: name === first,
        onchange: showTask,
      }),
      make.element("strong", {}, ` ${title}`),
      make.element("span", { className: "faint" }, text),
    );
  fill($("tasks"), [id], () => state.tasks.map(card));
  follow($("length"), choices.length ?? "Normal", id);
  follow($("model-size"), choices.model_size ?? "auto", id);
  const task = chosenTask();
  const owners = [id, state.images.path, task.name];
  const own = isOfFolder && choices.task === task.name ? choices : {};
  const targets = state.targets[task.name] ?? {};
  if (changed($("train"), owners)) problemIn($("train")).textContent = "";
  $("open-targets").hidden = !task.targets;
  $("targets-label").textContent = task.targets;
  follow($("targets"), targets.path ?? "", owners);
  fill($("partners"), [targets, own.targets === targets.path ? own : {}, owners], make.partners);
  follow($("dims"), own.dims ?? "", owners);
  const axes = { classify: [], "self-denoise": ["Z", "T"] }[task.name] ?? ["Z"];
  $("dims-field").hidden = !state.images.stack_axes?.some((axis) => axes.includes(axis));
  const isPainted = task.name === "segment" && !targets.path;
  $("targets").placeholder = task.name === "segment" ? "None: paint on the images here" : "";
  $("length-field").hidden = isPainted;
  $("start").textContent = isPainted ? "Start painting" : "Start training";
  showClasses(task.name === "segment" && (isPainted || Boolean(targets.values)), targets, owners);
  const isTyped = isPainted && $("targets").value.trim(); // Those masks are not open yet.
  const isReady = state.images.facts?.length && !isTyped && (!task.targets || isPainted || targets.text);
  $("start").disabled = !isReady || state.starting.working;
  const text = state.starting.working ? "Getting ready…" : "";
  const problem = state.starting.task === task.name && state.starting.problem;
  fill($("starting"), { text, problem }, make.progress);
}

function showClasses(isShown, masks, owners) {
  const { fields, strokes_of: earlier } = state.classes;
  $("classes-field").hidden = !isShown;
  $("strokes-field").hidden = !isShown || !(earlier || state.run?.can_be_painted);
  $("strokes-field").classList.toggle("is-invisible", !earlier);
  if (!isShown) return;
  const written = new Map(masks.values?.map(([value, name]) => [value, name]));
  const field = (each, position) => make.classField(each, position, written.get(each.value));
  fill($("names"), [fields, masks.path, owners], () => fields.map(field));
  for (const input of $("names").querySelectorAll("input")) {
    input.parentElement.hidden = `${input.field.value}` === $("ignore")?.value;
  }
  if (changed($("classes-field"), [fields, masks.path, owners])) {
    $("classes-field").open = fields.some(({ value, name }) => name !== written.get(value));
  }
  $("classes-help").textContent = masks.path
    ? "Name the masks' values, or add classes to paint. A value and a class of the same name become one."
    : "Name each kind of region, and the background. To change them later, start again: your strokes are kept.";
  $("strokes-of").textContent = `run ${parseInt(earlier)}`;
  follow($("keep-strokes"), true, earlier, owners);
  $("go-on").classList.toggle("is-invisible", earlier === state.run?.id);
}

function classChoices() {
  if ($("classes-field").hidden) return {};
  const inputs = $("names").querySelectorAll("label:not([hidden]) input");
  const names = Array.from(inputs, ({ field, value }) => ({ ...field, name: value }));
  return { names, strokes_of: $("keep-strokes").checked ? state.classes.strokes_of : null };
}

/** Carries a request of a run's painter, which sends it again if this fails. */
async function askPainter(name, request) {
  const response = await post("paint", { name, request });
  const { result, error } = response?.ok ? await response.json() : {};
  if (!result) throw new Error(error ?? "");
  if (result.download) make.element("a", { href: `/labels/${result.download}.zip`, download: "" }).click();
  return result;
}

function showPainter() {
  const { id, can_be_painted: isOffered = false, is_painted: isFixed = false, advice = "" } = state.run ?? {};
  $("painting").hidden = !isOffered;
  $("painting").classList.toggle("is-fixed", isFixed);
  if (isOffered && changed($("painting"), id)) $("painting").open = isFixed;
  $("advice").textContent = advice;
  $("painter").inert = state.starting.working; // A new run is taking the strokes so far.
  const name = isOffered && $("painting").open && id;
  if (!changed($("painter"), name)) return;
  painter?.dispose();
  painter = name ? mount($("painter"), (request) => askPainter(name, request), { server: "nbkit" }) : null;
  if (painter && wasStarted) $("training").scrollIntoView();
  wasStarted = false;
}

function showRun({ run, runs }) {
  $("training").hidden = !run;
  $("apply-number").textContent = run ? 4 : 3;
  if (!run) return;
  const option = ([value, text]) => make.element("option", { value, selected: value === run.id }, text);
  fill($("runs"), [runs, run.id], () => runs.map(option));
  if (changed($("planes"), run.id)) [places[0], places[1], $("side-view").checked] = [0.5, 0.5, false];
  $("pause").hidden = run.state !== "training";
  $("resume").hidden = run.state !== "paused";
  $("dashboard").hidden = run.share === undefined;
  fill($("progress"), run, make.progress);
  fill($("verdict"), run.verdict ?? null, make.verdict);
  fill($("comparison"), [run.headings, run.names, run.id], make.comparison);
  fill($("legend"), run.legend ?? [], make.legend);
  showPlane(run);
}

const sideView = () => Number($("side-view").checked);

function showPlane({ id, serial, planes }) {
  const axis = sideView();
  $("planes").hidden = !planes;
  if (planes) {
    $("plane").max = planes.counts[axis] - 1;
    $("plane").value = Math.floor(places[axis] * planes.counts[axis]);
    $("plane-label").textContent = `Slice: ${axis ? "y" : planes.letter.toLowerCase()} = ${$("plane").value}`;
    $("side-label").textContent = `X${planes.letter} view`;
  }
  $("comparison").querySelectorAll("img").forEach((image, index) => {
    const query = new URLSearchParams(planes ? { serial, axis, place: places[axis] } : { serial });
    const source = `/pictures/${id}/${Math.floor(index / 3)}/${index % 3}?${query}`;
    // One request at a time, so that a dragged slider leaves no queue.
    image.onload = () => showPlane(state.run);
    if (image.complete && changed(image, source)) image.src = source;
  });
}

function showResults({ run, applying, results }) {
  $("which-model").options[0].disabled = !run;
  follow($("which-model"), run ? "run" : "file", run?.id);
  follow($("probabilities"), false, run?.id, $("which-model").value);
  $("model-field").hidden = $("browse-model").hidden = $("which-model").value === "run";
  $("probabilities-field").hidden = $("which-model").value === "run" && !run.has_probabilities;
  $("apply-button").disabled = applying.working;
  fill($("applying"), { ...applying, text: applying.working ? "Getting ready…" : "" }, make.progress);
  fill($("results"), results.map(({ id }) => id), (ids) => ids.map(() => make.element("article")));
  results.forEach((result, index) => {
    const article = $("results").children[index];
    fill(article, result.state, () => make.result(result, ask));
    const share = result.state === "working" ? result.share : undefined;
    fill(article.querySelector(".progress"), { ...result, share }, make.progress);
  });
}

/** The axes are those of the open folder, so they go when another is typed. */
function showAxes() {
  const { path, axes, asks_axes: areAsked } = state.images;
  const isOpen = $("folder").value === path;
  follow($("axes"), axes, path, isOpen);
  $("axes-field").hidden = !isOpen || !(areAsked || axes);
}

function show() {
  document.querySelector("main").hidden = false;
  const where = `${state.unsaved.length ? "Not all of your" : "Your"} work is saved in ${state.directory}${state.unsaved.length + state.damaged.length ? "." : ""}`;
  $("where").textContent = [where, ...state.unsaved, ...state.damaged].join(" ");
  follow($("folder"), state.images.path, state.images.serial);
  follow($("source"), state.images.path);
  showAxes();
  fill($("images"), state.images, make.images);
  showTask();
  showRun(state);
  showPainter();
  showResults(state);
}

/** Lets the user walk through the folders of the server's machine, to fill in a path. */
async function browse(button, path) {
  const input = $(button.dataset.browse);
  const ending = button.dataset.ending ?? "";
  const listing = await ask("browse", { path: path ?? (input.value || $("folder").value), ending }, button);
  if (!listing) return $("browser").close();
  const choose = (chosen) => {
    input.value = chosen;
    showAxes();
    $("browser").close();
    if (input.form?.id.startsWith("open")) input.form.requestSubmit();
  };
  const item = (text, onclick) => make.element("button", { onclick }, text);
  $("browser-path").textContent = listing.path;
  $("browser-items").replaceChildren(
    item("↑ Up", () => browse(button, listing.parent)),
    ...listing.folders.map(([name, inner]) => item(`${name}/`, () => browse(button, inner))),
    ...listing.files.map(([name, file]) => item(name, () => choose(file))),
  );
  $("browser-choose").hidden = Boolean(ending);
  $("browser-choose").onclick = () => choose(listing.path);
  if (!$("browser").open) $("browser").showModal();
}

function maskChoices() {
  if (!$("ignore")) return {};
  const chosen = $("ignore").value;
  const ignore = chosen === "auto" ? chosen : chosen ? Number(chosen) : null;
  const values = state.targets.segment.values.map(([value]) => value).filter((value) => value !== ignore);
  return { ignore, classes: $("classes")?.checked ? values : null, blank: $("blank")?.value ?? "auto" };
}

function onSubmit(id, name, body) {
  $(id).onsubmit = (event) => {
    event.preventDefault();
    ask(name, body(), $(id));
  };
}

onSubmit("open", "choose_folder", () => ({
  path: $("folder").value,
  axes: $("axes-field").hidden ? null : $("axes").value,
}));
onSubmit("open-targets", "choose_targets", () => ({ task: chosenTask().name, path: $("targets").value }));
onSubmit("train", "train", () => ({
  task: chosenTask().name,
  length: $("length").value,
  model_size: $("model-size").value,
  dims: $("dims-field").hidden ? null : Number($("dims").value) || null,
  ...maskChoices(),
  ...classChoices(),
}));
onSubmit("apply", "apply", () => ({
  folder: $("source").value,
  model: $("which-model").value === "file" ? $("model").value : null,
  probabilities: $("probabilities").checked && !$("probabilities-field").hidden,
}));
$("targets").oninput = $("partners").onchange = showTask;
$("targets").onchange = ({ target }) => target.value.trim() || target.form.requestSubmit();
$("start").onclick = () => (wasStarted = true);
$("add-class").onclick = () => {
  $("names").append(make.classField({}, $("names").children.length));
  $("names").lastChild.lastChild.focus();
};
$("go-on").onclick = ({ target }) => ask("select", { name: state.classes.strokes_of }, target);
$("painting").ontoggle = showPainter;
$("folder").oninput = showAxes;
$("runs").onchange = ({ target }) => ask("select", { name: target.value }, target);
$("pause").onclick = ({ target }) => ask("pause", {}, target);
$("resume").onclick = ({ target }) => ask("resume", {}, target);
$("side-view").onchange = () => showPlane(state.run);
$("plane").oninput = ({ target }) => {
  places[sideView()] = (target.valueAsNumber + 0.5) / state.run.planes.counts[sideView()];
  showPlane(state.run);
};
$("which-model").onchange = () => showResults(state);
for (const button of document.querySelectorAll("[data-browse]")) button.onclick = () => browse(button);

history.replaceState(null, "", "/"); // A cookie has taken the token's place.
await ask("open_tab");
while (!isRefused) {
  await new Promise((resolve) => setTimeout(resolve, POLL_MILLISECONDS));
  await ask("state");
}
