import itertools
import tracemalloc
from fractions import Fraction

import numpy as np
import pytest

from nbkit.images.strokes import MOST_POINTS, Stroke, checked_strokes, paint
from tests.support.painting import drawn, random_strokes


@pytest.mark.parametrize("seed", range(30))
def test_strokes_paint_the_pixels_within_their_radius_whatever_the_box(seed):
    rng = np.random.default_rng(seed)
    strokes = random_strokes(rng, (40, 50), on_grid=seed % 2)
    expected = drawn(np.full((40, 50), 2), strokes)
    for top, left, height, width in (0, 0, 40, 50), (*rng.integers(0, 25, 2), 11, 17):
        mask = np.full((height, width), 2, np.int8)
        paint(mask, map(Stroke._make, strokes), (top, left))
        assert np.array_equal(mask, expected[top : top + height, left : left + width])
    for stroke in map(Stroke._make, strokes):
        outside = drawn(np.zeros((40, 50)), [(1, *stroke[1:])])
        outside[stroke.box((40, 50))] = 0
        assert not outside.any()


def test_a_pixel_at_exactly_the_radius_is_painted():
    mask = np.zeros((40, 40), np.int8)
    paint(mask, [Stroke(1, 5, ((10, 10), (19, 22)))])
    for y, x in np.ndindex(mask.shape):
        along = min(max(Fraction((y - 10) * 9 + (x - 10) * 12, 225), 0), 1)
        assert mask[y, x] == ((y - 10 - 9 * along) ** 2 + (x - 10 - 12 * along) ** 2 <= 25)


def test_a_stroke_of_many_points_has_no_gap():
    turns = np.linspace(0, 12, 700)
    points = tuple(zip(30 + 2 * turns * np.sin(turns), 30 + 2 * turns * np.cos(turns), strict=True))
    points = (*points[:256], (0, 0), (59, 3), *points[256:])
    paint(mask := np.zeros((60, 60), np.int8), [Stroke(1, 1.2, points)])
    assert np.array_equal(mask, drawn(np.zeros((60, 60)), [(1, 1.2, points)]))


def test_a_long_thin_stroke_needs_little_memory():
    mask = np.zeros((4000, 4000), np.int8)
    tracemalloc.start()
    paint(mask, [Stroke(1, 2, ((0, 0), (3999, 3999)))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert mask.diagonal().all()
    assert peak < 2e6


@pytest.mark.parametrize(
    ("strokes", "error", "words"),
    [
        (None, TypeError, "must be a list"),
        ([], ValueError, "is empty"),
        ((1, 2, [(3, 4)]), TypeError, "single stroke goes in a list"),
        ([(2, 2, [(3, 4)])], ValueError, "0 for 'background', 1 for 'cell', or None"),
        ([(-1, 2, [(3, 4)])], ValueError, "position in the classes"),
        ([("cell", 2, [(3, 4)])], TypeError, "1 for 'cell'"),
        ([(True, 2, [(3, 4)])], TypeError, "position in the classes"),
        ([(1, 0, [(3, 4)])], ValueError, "radius must be above 0"),
        ([(1, np.nan, [(3, 4)])], ValueError, "radius must be a finite"),
        ([(1, 1e4, [(3, 4)])], ValueError, "at most 1024"),
        ([(1, 2, [])], TypeError, "at least one"),
        ([(1, 2, (3, 4))], TypeError, r"list of \(y, x\)"),
        ([(1, 2, [(3, 4, 5)])], TypeError, r"list of \(y, x\)"),
        ([(1, 2, [("3", "4")])], TypeError, r"list of \(y, x\)"),
        ([(1, 2, [(3, 4)]), (1, 2, [(3, np.nan)])], ValueError, r"strokes\[1\] has the point"),
        ([(1, 2, [(45, 10)])], ValueError, "20 high and 50 wide"),
        ([(1, 0.1, [(3.5, 3.5)])], ValueError, "centre of no pixel"),
        ([(1, 2, itertools.repeat((3, 4)))], ValueError, f"{MOST_POINTS:,} points"),
        ([(1, 2, [(0, 0), (0, 1e9)])], ValueError, "pixels of length"),
    ],
)
def test_bad_strokes_are_refused(strokes, error, words):
    with pytest.raises(error, match=words):
        checked_strokes(strokes, ["background", "cell"], (20, 50))


def test_strokes_may_be_arrays_and_leave_the_image():
    given = [[np.int64(1), np.float32(2), np.array([[3, 4], [-9, 70]], np.int8)]]
    assert checked_strokes(given, "ab", (20, 50)) == ((1, 2.0, ((3.0, 4.0), (-9.0, 70.0))),)
