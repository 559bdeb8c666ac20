// What a person has chosen and is drawing, and what is asked of Python's `Painter` for that.

const GHOST_MS = 400; // The last slice stays for so long, so that scrolling does not flicker.
const MOST_POINTS = 4000;
const MARK_RADIUS = 17;

class Painting {
  tool = "brush";
  value = 0;
  size = 5;
  stack = 0;
  slice = 0;
  channel = null;
  black = 0;
  white = 1;
  showsPrediction = true;
  showsLabels = true;
  isSpaceDown = false;
  pointer = null; // On the screen, while a mouse or a pen is over the image.
  stroke = null; // While it is being drawn.
  last = null; // Where the latest stroke ended, or where Next or an undo has led.
  job = null;
  note = "";
  camera = new Camera();

  constructor(root, link, { setup, status }) {
    Object.assign(this, { link, setup, status, tiles: new Tiles(setup) });
    this.predictionOpacity = setup.opacities.prediction;
    this.labelsOpacity = setup.opacities.labels;
    const [canvas, cursor] = [element("canvas"), element("canvas")];
    this.surface = element("div", { className: "nbkit-paint-stage", tabIndex: 0 }, canvas, cursor);
    this.surface.role = "application";
    this.surface.ariaLabel = "The image to paint on, with its labels and the prediction";
    this.stage = new Stage(canvas, cursor, this.camera);
    this.camera.widest = setup.widest;
    this.outbox = new Outbox(setup.key, (request) => this.deliver(request));
    this.controls = makeControls(this);
    this.surface.append(link.alert);
    root.replaceChildren(...this.controls.above, this.surface, ...this.controls.below);
    this.open(...setup.start);
  }

  get shape() {
    return this.setup.stacks[this.stack];
  }

  get plane() {
    return `${this.stack}/${this.slice}`;
  }

  get pans() {
    return this.tool === "pan" || this.isSpaceDown;
  }

  get unsettled() {
    return [...strokesOf(this.outbox.edits), this.stroke].filter(Boolean);
  }

  // Choices.

  choose(choices) {
    this.move(() => Object.assign(this, choices));
  }

  move(change) {
    change();
    this.redraw();
    this.link.poke();
  }

  chooseClass(value) {
    if (value < this.setup.classes.length) this.choose({ value, tool: "brush" });
  }

  stepSize(steps) {
    this.choose({ size: SIZES[SIZES.indexOf(this.size) + steps] ?? this.size });
  }

  zoomBy(factor, about = this.pointer ?? this.camera.room.map((side) => side / 2)) {
    this.move(() => this.camera.hold(this.camera.toImage(about), about, this.camera.zoom * factor));
  }

  stepSlice(steps) {
    if (this.shape.count > 1) this.open(this.stack, this.slice + steps);
    else this.open(this.stack + steps);
  }

  open(stack, slice = this.slice) {
    const shape = this.setup.stacks[stack];
    if (!shape) return;
    this.finish();
    if (stack !== this.stack) this.ghost = null;
    else if (this.tiles.of("image", this.plane).length) this.ghost = this.plane;
    this.ghostUntil = performance.now() + GHOST_MS;
    setTimeout(() => this.redraw(), GHOST_MS);
    this.camera.open([shape.height, shape.width]);
    this.choose({ stack, slice: clamp(slice, 0, shape.count - 1) });
  }

  // Strokes.

  // The brush sits on a pixel, or between four if its size is even, so it has one shape everywhere.
  snapped(point) {
    const shift = this.size % 2 ? 0 : 0.5;
    return point.map((at) => Math.round(at - shift) + shift);
  }

  hover(pointer) {
    this.pointer = pointer;
    this.redraw(false);
  }

  begin(point, erases, isJoined) {
    const value = erases || this.tool === "eraser" ? null : this.value;
    const joined = isJoined && this.last?.plane === this.plane ? [this.last.point] : [];
    this.stroke = { kind: "stroke", plane: this.plane, value, radius: this.size / 2, points: [] };
    Object.assign(this, { showsLabels: true, ghost: null });
    this.extend([...joined, point]);
  }

  extend(points) {
    const { stroke, camera } = this;
    if (!stroke) return;
    const known = stroke.points.length;
    for (const point of points.map((each) => this.snapped(each))) {
      if (`${point}` !== `${stroke.points.at(-1)}`) stroke.points.push(point);
    }
    const added = { ...stroke, points: stroke.points.slice(Math.max(known - 1, 0)) };
    this.tiles.makeRoom(added, camera.level, camera.sides);
    this.tiles.paint(added);
    this.redraw();
    if (stroke.points.length < MOST_POINTS) return;
    this.finish();
    this.stroke = { ...stroke, points: stroke.points.slice(-1) };
  }

  finish() {
    const { stroke } = this;
    this.stroke = null;
    if (!stroke || !overlaps(strokeBox(stroke), [0, 0, ...this.camera.sides])) return;
    this.last = { plane: stroke.plane, point: stroke.points.at(-1) };
    this.edit(stroke);
  }

  // Forgets the stroke that is being drawn.
  cancel() {
    this.stroke = null;
    this.tiles.repaint(this.unsettled);
    this.redraw();
  }

  edit(content) {
    this.finish();
    this.note = "";
    this.outbox.add({ ...content, made: this.status.log });
    if (content.kind !== "stroke") this.tiles.repaint(this.unsettled);
    this.redraw();
  }

  async deliver(request) {
    const reply = await this.link.send(request);
    if (reply?.refused) this.note = reply.refused;
    const isLatest = !this.stroke && request.edits.at(-1) === this.outbox.edits.at(-1);
    if (reply?.changed && isLatest) this.reveal(reply.changed);
    this.undelivered = reply?.problem;
    // The outbox notes what is done before the labels are asked for.
    setTimeout(() => this.move(() => {}));
    return reply;
  }

  // Goes to a stroke that was undone or redone out of sight, so that none goes unnoticed.
  reveal({ stack, slice, box }) {
    if (`${stack}/${slice}` === this.plane && overlaps(box, this.camera.box)) return;
    this.visit(stack, slice, (box[0] + box[2] - 1) / 2, (box[1] + box[3] - 1) / 2);
  }

  // Python.

  start(kind) {
    if (!this.job) this.choose({ job: { id: newId(), kind }, note: "" });
  }

  // Returns the next request. The labels in its reply hold all edits that are confirmed by now.
  request() {
    const done = this.outbox.takeDone();
    if (done.length) {
      this.tiles.settle(strokesOf(done));
      this.tiles.repaint(this.unsettled);
    }
    const { plane, camera, channel, black, white, job } = this;
    const focus = this.last?.plane === plane ? this.last.point : camera.centre;
    const predicts = this.showsPrediction && this.predictionOpacity > 0;
    const { level, box } = camera;
    const view = { plane, level, box, focus, channel, black, white, predicts };
    return { view, have: this.tiles.versions(view), job };
  }

  async take({ status, tiles = [], job }) {
    const pictures = await Promise.all(tiles.map(decoded));
    const isOtherModel = status.model !== this.status.model;
    if (isOtherModel) this.tiles.drop("prediction");
    const isFaded = `${status.stale}` !== `${this.status.stale}`;
    this.status = status;
    this.tiles.add(pictures, this.unsettled);
    if (job && job.id === this.job?.id) {
      Object.assign(this, { job: null, note: job.note ?? "" });
      if (job.place) this.visit(...job.place);
    }
    if (isOtherModel) this.link.poke();
    this.redraw(isOtherModel || isFaded || pictures.length > 0);
  }

  visit(stack, slice, y, x) {
    this.open(stack, slice);
    this.last = { plane: this.plane, point: [y, x], isMarked: true };
    const { camera } = this;
    if (!camera.isFitted || camera.zoom < 0.7) camera.reveal([y, x], Math.max(camera.zoom, 1));
  }

  // Drawing.

  redraw(withTiles = true) {
    this.areTilesDue ||= withTiles;
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      if (this.areTilesDue) this.drawTiles();
      this.areTilesDue = false;
      this.drawCursor();
      this.controls.update();
    });
  }

  drawTiles() {
    const isEmpty = !this.tiles.of("image", this.plane).length;
    const plane = (isEmpty && performance.now() < this.ghostUntil && this.ghost) || this.plane;
    const { stale } = this.status;
    this.stage.draw([
      [this.tiles.of("image", plane), 1],
      [this.tiles.of("prediction", plane), this.showsPrediction * this.predictionOpacity, stale],
      [this.tiles.of("labels", plane), this.showsLabels * this.labelsOpacity],
    ]);
  }

  drawCursor() {
    const { pointer, last, camera } = this;
    const value = this.stroke ? this.stroke.value : this.tool === "brush" ? this.value : null;
    const brush = pointer &&
      !this.pans && {
        point: this.snapped(camera.toImage(pointer)),
        radius: this.size / 2,
        colour: this.setup.classes[value]?.colour ?? "#fff",
        width: 1.5,
      };
    const isMarked = last?.isMarked && last.plane === this.plane;
    const mark = isMarked && { point: last.point, radius: MARK_RADIUS, colour: "#fff", width: 2.5 };
    this.stage.drawCursor(brush, mark);
    this.surface.dataset.pans = this.pans;
  }
}
