import numpy as np
import pytest

from nbkit.run.scoring.uncertainty import NEIGHBOURHOOD, UnsurePixel, least_sure


class Images:
    """Probabilities of the first of two classes, and labels."""

    def __init__(self, *sizes):
        self.first = [np.full(size, 0.99, np.float32) for size in sizes]
        self.labels = [np.full(size, -1) for size in sizes]
        self.reads = [np.zeros(size, int) for size in sizes]

    def probabilities(self, image, window):
        self.reads[image][window] += 1
        return np.stack([self.first[image][window], 1 - self.first[image][window]], axis=-1)

    def least_sure(self, shown=(), seconds=np.inf):
        sizes = [each.shape for each in self.first]
        return least_sure(sizes, self.probabilities, lambda i, w: self.labels[i][w], shown, seconds)


@pytest.mark.parametrize("seed", range(8))
def test_an_unsure_patch_is_found_anywhere_and_each_pixel_is_read_once(seed):
    rng = np.random.default_rng(seed)
    images = Images(*map(tuple, rng.integers(20, 600, (4, 2))))
    image = int(rng.integers(4))
    y, x = (int(rng.integers(side - 12)) for side in images.first[image].shape)
    images.first[image][y : y + 12, x : x + 12] = 0.55
    found = images.least_sure()
    assert found.image == image
    assert y <= found.y < y + 12
    assert x <= found.x < x + 12
    assert all((reads == 1).all() for reads in images.reads)


def test_a_region_wins_over_the_edge_between_two_classes():
    images = Images((200, 200))
    images.first[0][:, 100:] = 0.01
    images.first[0][:, 99:101] = 0.5
    images.first[0][20:45, 20:45] = 0.65
    assert images.first[0][images.least_sure()[1:]] == np.float32(0.65)


def test_only_the_two_likeliest_classes_count():
    values = np.empty((2, 50, 50, 3))
    values[0], values[1] = (0.25, 0.5, 0.25), (0.5, 0, 0.5)
    found = least_sure([(50, 50)] * 2, lambda i, w: values[i][w], lambda i, w: -np.ones((50, 50)))
    assert found.image == 1


def test_labels_and_missing_data_are_passed_over():
    images = Images((100, 100), (100, 100), (100, 100))
    images.first[0][:], images.labels[0][:] = 0.5, 1
    images.first[1][:] = np.nan
    images.first[2][:50], images.labels[2][:40] = 0.9, 0
    found = images.least_sure()
    assert found.image == 2
    assert 40 <= found.y < 50


def test_complete_masks_still_have_a_least_sure_place():
    images = Images((100, 100), (100, 100))
    images.labels[0][:] = images.labels[1][:] = 0
    images.first[1][60:80, 10:30] = 0.5
    found = images.least_sure()
    assert images.first[found.image][found[1:]] == 0.5


def test_each_place_is_new_until_none_is_left():
    images, shown = Images((70, 90)), []
    images.first[0][:] = np.random.default_rng(0).uniform(size=(70, 90))
    while found := images.least_sure(shown):
        assert all(max(abs(found.y - y), abs(found.x - x)) > NEIGHBOURHOOD for _, y, x in shown)
        shown.append(found)
    assert 2 <= len(shown) <= 9


def test_the_search_of_huge_images_ends_with_its_time_and_goes_elsewhere_next():
    windows = []

    def probabilities(image, window):
        windows.append((image, window))
        return np.full((*(side.stop - side.start for side in window), 2), 0.5)

    shown = []
    for _ in range(3):
        sizes = [(50_000, 50_000)] * 1000
        shown.append(least_sure(sizes, probabilities, lambda i, w: np.array(-1), shown, seconds=0))
    assert len(windows) == len({place.image for place in shown}) == 3
    assert all(isinstance(place, UnsurePixel) for place in shown)
