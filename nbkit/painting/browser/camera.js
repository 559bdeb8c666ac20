// Which part of an image is in view. Points are [y, x]: on the image in pixels, whose centres are
// whole numbers, and on the screen in CSS pixels from the canvas's corner.

const MOST_ZOOM = 64;
const COARSEST_LEVEL = 5;
const clamp = (value, low, high) => Math.min(Math.max(value, low), high);

class Camera {
  room = [1, 1];
  sides = [1, 1];
  centre = [0, 0];
  zoom = 1;
  ratio = 1; // The screen's pixels to a CSS pixel.
  widest = Infinity; // The most pixels that are in view along a side.
  isFitted = true;

  get fittingZoom() {
    const zooms = this.room.map((room, axis) => room / Math.min(this.sides[axis], this.widest));
    return Math.min(...zooms, MOST_ZOOM);
  }

  get leastZoom() {
    const least = this.room.map((room, axis) => (this.sides[axis] > this.widest) * room);
    return Math.max(Math.max(...least) / this.widest, Math.min(this.fittingZoom / 2, 1));
  }

  // Pictures of this level have one pixel for 2 ** level of the image's, along each side.
  get level() {
    const halvings = -Math.log2(this.zoom * Math.min(this.ratio, 2));
    return clamp(Math.floor(halvings + 0.25), 0, COARSEST_LEVEL);
  }

  // The first row and column in view, and those after the last.
  get box() {
    const ends = [[0, 0], this.room].map((corner) => this.toImage(corner));
    return [
      ...ends[0].map((at, axis) => clamp(Math.floor(at + 0.5), 0, this.sides[axis] - 1)),
      ...ends[1].map((at, axis) => clamp(Math.ceil(at + 0.5), 1, this.sides[axis])),
    ];
  }

  toImage(point) {
    return point.map((at, axis) => (at - this.room[axis] / 2) / this.zoom + this.centre[axis]);
  }

  toScreen(point) {
    return point.map((at, axis) => (at - this.centre[axis]) * this.zoom + this.room[axis] / 2);
  }

  resize(room, ratio) {
    Object.assign(this, { room, ratio });
    if (this.isFitted) this.fit();
    else this.lookAt(this.centre, this.zoom);
  }

  // Another image of the same size keeps the view, so that the two can be compared.
  open(sides) {
    if (`${sides}` === `${this.sides}`) return;
    this.sides = sides;
    this.fit();
  }

  fit() {
    const middle = this.sides.map((side) => (side - 1) / 2);
    this.lookAt(middle, this.fittingZoom);
    this.isFitted = true;
  }

  lookAt(point, zoom = this.zoom) {
    this.hold(point, [this.room[0] / 2, this.room[1] / 2], zoom);
  }

  // Brings a point as near to the middle as it can be without much room left empty.
  reveal(point, zoom) {
    const centre = point.map((at, axis) => {
      const [side, half] = [this.sides[axis], (this.room[axis] / 2 - 20) / zoom];
      return side > 2 * half ? clamp(at, half, side - half) : (side - 1) / 2;
    });
    this.lookAt(centre, zoom);
  }

  // Puts a point of the image at a point of the screen.
  hold(point, onScreen, zoom = this.zoom) {
    this.zoom = clamp(zoom, this.leastZoom, MOST_ZOOM);
    this.centre = point.map((at, axis) => {
      const centre = at - (onScreen[axis] - this.room[axis] / 2) / this.zoom;
      return clamp(centre, -0.5, this.sides[axis] - 0.5);
    });
    this.isFitted = false;
  }
}
