"""Drives the painting panel in Chromium, for tests, benchmarks and screenshots."""

import numpy as np

PIXELS = """(canvas, points) => points.map(([y, x]) => {
    const scale = canvas.width / canvas.clientWidth;
    return [...canvas.getContext("2d").getImageData(x * scale, y * scale, 1, 1).data];
})"""


class Easel:
    """One view of the panel, which shows all of an image."""

    def __init__(self, notebook, number=0, sides=(90, 120)):
        self.notebook, self.page, self.sides = notebook, notebook.page, np.array(sides)
        self.panel = self.page.locator(".nbkit-paint").nth(number)
        self.canvas = self.panel.locator("canvas").first
        self.canvas.evaluate("canvas => canvas.scrollIntoView({block: 'center'})")
        self.devices = self.page.context.new_cdp_session(self.page)
        self.zoom, self.centre = None, (self.sides - 1) / 2
        self.until(lambda: self.colours([self.centre])[0, 3] == 255)

    def within(self, points):
        box = self.canvas.bounding_box()
        room = np.array([box["height"], box["width"]])
        return (points - self.centre) * (self.zoom or min(room / self.sides)) + room / 2

    def at(self, *point):
        """Returns x and y on the page."""
        box, (y, x) = self.canvas.bounding_box(), self.within(np.array(point))
        return x + box["x"], y + box["y"]

    def colours(self, points):
        return np.array(self.canvas.evaluate(PIXELS, self.within(np.array(points)).tolist()))

    def until(self, condition):
        for _ in range(600):
            if condition():
                return
            self.page.wait_for_timeout(100)
        raise AssertionError(self.panel.inner_text())

    def drag(self, first, *others, button="left"):
        mouse = self.page.mouse
        mouse.move(*self.at(*first))
        mouse.down(button=button)
        for point in others:
            mouse.move(*self.at(*point))
        mouse.up(button=button)

    def pen(self, kind, *point):
        x, y = self.at(*point)
        event = {"type": f"mouse{kind}", "x": x, "y": y, "pointerType": "pen", "button": "left"}
        self.devices.send("Input.dispatchMouseEvent", event | {"buttons": int(kind != "Released")})

    def touch(self, kind, *points):
        places = [dict(zip("xy", self.at(*point), strict=True)) for point in points]
        self.devices.send(
            "Input.dispatchTouchEvent", {"type": f"touch{kind}", "touchPoints": places}
        )

    def press(self, *keys):
        for key in keys:
            self.page.keyboard.press(key)

    def labels(self, count):
        self.notebook.until(f"len(labels()) == {count}")
        return self.notebook.value("labels()")

    def is_coloured(self, *point):
        return len(set(self.colours([point])[0, :3])) > 1

    def coloured(self, rows, columns):
        grid = np.stack(np.meshgrid(rows, columns, indexing="ij"), axis=-1)
        return np.ptp(self.colours(grid.reshape(-1, 2))[:, :3], axis=1).reshape(grid.shape[:2]) > 0
