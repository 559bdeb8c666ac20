// Draws the tiles on a canvas, with the brush's outline, the place that Next has found, and a map
// that shows where the view is.

const MAP_SIDE = 72;
const STALE_OPACITY = 0.4;

class Stage {
  layer = document.createElement("canvas");

  constructor(canvas, cursor, camera) {
    Object.assign(this, { canvas, cursor, camera });
  }

  resize() {
    const { clientHeight: height, clientWidth: width } = this.canvas;
    const ratio = window.devicePixelRatio;
    if (!width || `${[height, width, ratio]}` === `${[...this.camera.room, this.camera.ratio]}`) {
      return false;
    }
    for (const canvas of [this.canvas, this.cursor, this.layer]) {
      Object.assign(canvas, {
        width: Math.round(width * ratio),
        height: Math.round(height * ratio),
      });
    }
    this.camera.resize([height, width], ratio);
    return true;
  }

  // Where an event is, in the canvas's own CSS pixels even if the page is scaled.
  pointOf(event) {
    const box = this.canvas.getBoundingClientRect();
    const [height, width] = this.camera.room;
    return [
      ((event.clientY - box.top) * height) / box.height,
      ((event.clientX - box.left) * width) / box.width,
    ];
  }

  // A box of the image as x, y, width and height in whole pixels of the screen, so tiles join.
  rectangle([top, left, bottom, right]) {
    const { camera } = this;
    const corner = (y, x) =>
      camera.toScreen([y - 0.5, x - 0.5]).map((at) => Math.round(at * camera.ratio));
    const [[y, x], [endY, endX]] = [corner(top, left), corner(bottom, right)];
    return [x, y, endX - x, endY - y];
  }

  // Each layer is its tiles, its opacity, and the boxes of any tiles that are stale and so faint.
  // Tiles of other levels fill in for missing ones.
  draw(layers) {
    const { camera } = this;
    const [context, own] = [this.canvas, this.layer].map((canvas) => canvas.getContext("2d"));
    const whole = [0, 0, this.canvas.width, this.canvas.height];
    const { level, box } = camera;
    context.clearRect(...whole);
    context.save();
    context.beginPath();
    context.rect(...this.rectangle([0, 0, ...camera.sides]));
    context.clip();
    for (const [tiles, opacity, stale = []] of layers) {
      if (!tiles.length || !opacity) continue;
      own.clearRect(...whole);
      const inView = tiles.filter((tile) => overlaps(tile.box, box));
      for (const tile of inView.sort((a, b) => (a.level === level) - (b.level === level))) {
        const {
          picture,
          box: [top, left],
        } = tile;
        const step = 2 ** tile.level;
        own.clearRect(...this.rectangle(tile.box));
        if (!picture) continue;
        own.globalAlpha = stale.some((each) => overlaps(each, tile.box)) ? STALE_OPACITY : 1;
        own.imageSmoothingEnabled = step * camera.zoom * camera.ratio < 1;
        const ends = [top + picture.height * step, left + picture.width * step];
        own.drawImage(picture, ...this.rectangle([top, left, ...ends]));
      }
      context.globalAlpha = opacity;
      context.drawImage(this.layer, 0, 0);
    }
    context.restore();
  }

  // The map's x, y, width and height in CSS pixels, if the image is too large to be seen whole.
  get map() {
    const { sides, room, widest } = this.camera;
    if (Math.max(...sides) <= widest) return null;
    const [height, width] = sides.map((side) =>
      Math.max((MAP_SIDE * side) / Math.max(...sides), 8),
    );
    return [room[1] - width - 8, room[0] - height - 8, width, height];
  }

  // The point of the image that a point of the map stands for, or null beside the map.
  onMap([y, x]) {
    const [left, top, width, height] = this.map ?? [];
    const shares = [(y - top) / height, (x - left) / width];
    const isInside = shares.every((share) => share >= 0 && share <= 1);
    return isInside ? shares.map((share, axis) => share * this.camera.sides[axis]) : null;
  }

  // `brush` and `mark` are circles on the image, or null.
  drawCursor(brush, mark) {
    const { camera, map } = this;
    const context = this.cursor.getContext("2d");
    context.setTransform(camera.ratio, 0, 0, camera.ratio, 0, 0);
    context.clearRect(0, 0, camera.room[1] + 1, camera.room[0] + 1);
    const outline = (colour, width, trace) => {
      context.beginPath();
      trace();
      for (const [strokeStyle, lineWidth] of [
        ["#000a", width + 2],
        [colour, width],
      ]) {
        Object.assign(context, { strokeStyle, lineWidth }).stroke();
      }
    };
    for (const { point, radius, colour, width } of [mark, brush].filter(Boolean)) {
      const [y, x] = camera.toScreen(point);
      outline(colour, width, () => context.arc(x, y, Math.max(radius * camera.zoom, 1), 0, 7));
    }
    if (!map) return;
    const [top, left, bottom, right] = camera.box.map(
      (at, i) => map[1 - (i % 2)] + (at / camera.sides[i % 2]) * map[3 - (i % 2)],
    );
    Object.assign(context, { fillStyle: "#0008" }).fillRect(...map);
    outline("#fff", 1, () => context.rect(...map));
    outline("#ffd600", 1, () => context.rect(left, top, right - left, bottom - top));
  }
}
