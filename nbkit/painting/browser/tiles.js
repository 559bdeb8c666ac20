// The pictures that Python has sent, in three layers: "image", "prediction" and "labels".
// Strokes that Python's labels may still lack are painted into them here.

const MOST_KEPT_PIXELS = 2 ** 25;
const SLACK = 1e-8; // As in images/strokes.py, whose rule `paintStroke` follows.

function strokeBox({ points, radius }) {
  const along = (axis) => points.map((point) => point[axis]);
  return [
    ...[0, 1].map((axis) => Math.ceil(Math.min(...along(axis)) - radius)),
    ...[0, 1].map((axis) => Math.floor(Math.max(...along(axis)) + radius) + 1),
  ];
}

const overlaps = (a, b) => a[0] < b[2] && b[0] < a[2] && a[1] < b[3] && b[1] < a[3];

// Paints the pixels whose centres are within the radius of the line. In a reduced tile a stroke
// is at least one of its pixels wide.
function paintStroke(picture, tile, { points, radius }, colour) {
  const { width, height } = picture;
  const pixels = new Uint32Array(picture.data.buffer);
  const step = 2 ** tile.level;
  const reach = (step > 1 ? Math.max(radius / step, 0.71) : radius) + SLACK;
  const line = points.map((point) => point.map((at, i) => (at + 0.5 - tile.box[i]) / step - 0.5));
  line.forEach(([by, bx], index) => {
    const [ay, ax] = line[Math.max(index - 1, 0)];
    const [dy, dx] = [by - ay, bx - ax];
    const bottom = Math.min(Math.max(ay, by) + reach, height - 1);
    const right = Math.min(Math.max(ax, bx) + reach, width - 1);
    for (let y = Math.max(Math.ceil(Math.min(ay, by) - reach), 0); y <= bottom; y++) {
      for (let x = Math.max(Math.ceil(Math.min(ax, bx) - reach), 0); x <= right; x++) {
        const along = clamp(((y - ay) * dy + (x - ax) * dx) / (dy * dy + dx * dx || 1), 0, 1);
        const squared = (y - ay - along * dy) ** 2 + (x - ax - along * dx) ** 2;
        if (squared <= reach * reach) pixels[y * width + x] = colour;
      }
    }
  });
}

async function decoded(tile) {
  if (!tile.data) return tile;
  const bytes = Uint8Array.from(atob(tile.data), (letter) => letter.charCodeAt(0));
  const picture = await createImageBitmap(new Blob([bytes]), { colorSpaceConversion: "none" });
  return { ...tile, data: null, picture };
}

class Tiles {
  kept = new Map(); // The least recently used come first.

  constructor({ classes, tile }) {
    this.side = tile;
    this.colours = classes.map(({ colour }) => {
      const bytes = [1, 3, 5].map((at) => parseInt(colour.slice(at, at + 2), 16));
      return new Uint32Array(Uint8Array.from([...bytes, 255]).buffer)[0];
    });
  }

  of(layer, plane) {
    return [...this.kept.values()].filter((tile) => tile.layer === layer && tile.plane === plane);
  }

  // What Python need not send again for a view.
  versions({ plane, level, box }) {
    const inView = (tile) =>
      tile.plane === plane && tile.level === level && overlaps(tile.box, box);
    const tiles = [...this.kept.values()].filter(inView);
    tiles.forEach((tile) => this.keep(tile));
    return Object.fromEntries(tiles.map((tile) => [tile.key, tile.version]));
  }

  keep(tile) {
    this.kept.delete(tile.key);
    this.kept.set(tile.key, tile);
  }

  add(tiles, strokes) {
    for (const tile of tiles) {
      this.keep(Object.assign(tile, { received: tile.picture }));
      if (tile.layer === "labels") this.repaint(strokes, [tile]);
    }
    let pixels = 0;
    for (const { key, picture } of [...this.kept.values()].reverse()) {
      pixels += Math.max(picture ? picture.width * picture.height : 0, 2 ** 12);
      if (pixels > MOST_KEPT_PIXELS) this.kept.delete(key);
    }
  }

  drop(layer) {
    for (const tile of this.kept.values()) if (tile.layer === layer) this.kept.delete(tile.key);
  }

  // Makes empty labels wherever a stroke goes before Python's have arrived.
  makeRoom(stroke, level, sides) {
    const [top, left, bottom, right] = strokeBox(stroke).map((at, i) => clamp(at, 0, sides[i % 2]));
    const side = this.side * 2 ** level;
    for (let y = top - (top % side); y < bottom; y += side) {
      for (let x = left - (left % side); x < right; x += side) {
        const key = `labels/${stroke.plane}/${level}/${y}/${x}`;
        const box = [y, x, y + side, x + side];
        if (!this.kept.has(key))
          this.keep({ key, layer: "labels", plane: stroke.plane, level, box });
      }
    }
  }

  // Adds a stroke to what the tiles show, and returns those that it touches.
  paint(stroke, tiles = this.of("labels", stroke.plane)) {
    const box = strokeBox(stroke);
    const touched = tiles.filter((tile) => tile.plane === stroke.plane && overlaps(tile.box, box));
    for (const tile of touched) {
      if (!tile.pixels) {
        const canvas = new OffscreenCanvas(this.side, this.side);
        const context = canvas.getContext("2d", { willReadFrequently: true });
        if (tile.picture) context.drawImage(tile.picture, 0, 0);
        tile.pixels = context.getImageData(0, 0, this.side, this.side);
        tile.picture = canvas;
      }
      paintStroke(tile.pixels, tile, stroke, this.colours[stroke.value] ?? 0);
      tile.picture.getContext("2d").putImageData(tile.pixels, 0, 0);
    }
    return touched;
  }

  // Has the tiles show what was received, with just these strokes over it.
  repaint(strokes, tiles = [...this.kept.values()].filter((tile) => tile.layer === "labels")) {
    for (const tile of tiles) Object.assign(tile, { picture: tile.received, pixels: null });
    for (const stroke of strokes) this.paint(stroke, tiles);
  }

  // Makes strokes that the run has taken a part of the tiles, until Python sends those again.
  settle(strokes) {
    this.repaint([]);
    for (const tile of strokes.flatMap((stroke) => this.paint(stroke))) {
      Object.assign(tile, { received: tile.picture, version: null });
    }
  }
}
