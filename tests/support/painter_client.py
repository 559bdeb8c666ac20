"""A browser's side of the conversation with a `Painter`, without the browser."""

import base64
import itertools
import json
import time

import imagecodecs
import numpy as np

from nbkit.painting import Painter

_names = itertools.count()


class Client:
    def __init__(self, run, painter=None):
        self.painter, self.name, self.key = painter or Painter(run), f"c{next(_names)}", None
        reply = self.ask()
        self.setup, self.status = reply["setup"], reply["status"]
        self.key, self.tiles = self.setup["key"], {}
        self.show(*self.setup["start"])

    def ask(self, **request):
        request = json.loads(json.dumps({"client": self.name, "key": self.key, **request}))
        return json.loads(json.dumps(self.painter.answer(request), allow_nan=False))

    def show(self, stack=0, number=0, **view):
        shape = self.setup["stacks"][stack]
        self.view = {
            "plane": f"{stack}/{number}",
            "level": 0,
            "box": [0, 0, shape["height"], shape["width"]],
            "focus": [0, 0],
            "channel": None,
            "black": 0,
            "white": 1,
            "predicts": True,
        } | view
        self.tiles = {}
        return self

    def edit(self, kind="stroke", **content):
        return {"id": f"e{next(_names)}", "kind": kind, "made": self.status["log"], **content}

    def stroke(self, value, radius, points):
        return self.edit(plane=self.view["plane"], value=value, radius=radius, points=points)

    def send(self, *edits, after=None):
        return self.ask(edits=edits, after=after)

    def poll(self, job=None):
        have = {key: tile["version"] for key, tile in self.tiles.items()}
        reply = self.ask(view=self.view, have=have, job=job)
        assert "status" in reply, reply
        self.status = reply["status"]
        self.tiles |= {tile["key"]: tile for tile in reply["tiles"]}
        return reply

    def settle(self, job=None):
        """Polls until nothing more is on its way, and returns the last reply."""
        deadline = time.monotonic() + 120
        while (reply := self.poll(job))["awaited"]:
            assert time.monotonic() < deadline, reply["status"]
            time.sleep(0.01)
        return reply

    def do(self, kind):
        return self.settle({"id": f"j{next(_names)}", "kind": kind})["job"]

    def layer(self, name):
        """Returns a layer of the view as RGB or RGBA."""
        level, (top, left, bottom, right) = self.view["level"], self.view["box"]
        tiles = [tile for tile in self.tiles.values() if tile["layer"] == name]
        first = np.min([(top, left), *(tile["box"][:2] for tile in tiles)], axis=0) >> level
        last = -(-np.max([(bottom, right), *(tile["box"][2:] for tile in tiles)], axis=0) >> level)
        picture = np.zeros((*(last - first), 3 + (name != "image")), np.uint8)
        for tile in (tile for tile in tiles if tile["data"]):
            data = base64.b64decode(tile["data"])
            is_png = data.startswith(b"\x89PNG")
            pixels = (imagecodecs.png_decode if is_png else imagecodecs.jpeg8_decode)(data)
            y, x = np.right_shift(tile["box"][:2], level) - first
            picture[y : y + pixels.shape[0], x : x + pixels.shape[1]] = pixels
        y, x = np.right_shift([top, left], level) - first
        return picture[y : -(-bottom >> level) - first[0], x : -(-right >> level) - first[1]]

    def classes(self, name):
        """Returns a layer as positions in the classes, with -1 where it is clear."""
        picture = self.layer(name)
        found = np.full(picture.shape[:2], -1)
        for position, each in enumerate(self.setup["classes"]):
            found[(picture == [*bytes.fromhex(each["colour"][1:]), 255]).all(axis=2)] = position
        return found
