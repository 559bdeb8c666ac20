"""The preset "instances" on images and volumes that are read in windows."""

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.backend import get_device
from nbkit.images.objects import grid
from nbkit.images.objects.numbering import numbered
from nbkit.images.units import census
from nbkit.presets import instances, volumes
from nbkit.run import view_of
from nbkit.run.scoring import objects
from tests.support import large
from tests.support.large import all_is_large  # noqa: F401
from tests.support.objects import assigned_scores, balls, drawing, finder, picture

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def pairs_of(image, labels):
    files = large.tiled("x.tif", image), large.tiled("y.tif", np.int32(labels))
    return nk.get_images(files[0], "auto").with_targets(nk.get_images(files[1], "labels"))


def scored(image, labels):
    crops = nk.Crops(pairs_of(image, labels), (4,) * image.ndim, 1, instances=True, normalize=None)
    with nk.Run(finder(image.ndim), crops, nk.Adam(), loss="bce") as run:
        return objects.evaluate(view_of(run).recipe, finder(image.ndim), crops, get_device("cpu"))


@pytest.mark.parametrize("shape", [(90, 110), (13, 64, 70)])
def test_the_scores_are_the_same_in_blocks_and_in_windows(shape, monkeypatch, request):
    drawn = balls(shape, 14, 9)
    drawn[..., 40:46, :] = 99
    image, true = drawing(drawn), np.roll(drawn, 2, axis=-1) * (drawn != 3)
    true[true == 5] = 6
    true[..., :2] = 0
    wanted = assigned_scores([(finder(len(shape)).predict(image), numbered(true))])
    assert 0.5 < wanted["f1"] < 1
    assert list(scored(image, true).values())[:4] == pytest.approx(list(wanted.values()))
    true[6], true[..., 50:, :20] = -1, -1
    whole = scored(image, true)
    if len(shape) == 3:  # The objects on both sides of a slice without labels are counted apart.
        parts = [scored(image[part], true[part]) for part in (slice(6), slice(7, None))]
        for key in "true_objects", "found_objects":
            assert whole[key] == sum(each[key] for each in parts)
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 8 ** (len(shape) + 1))
    assert scored(image, true) == pytest.approx(whole)
    request.getfixturevalue("all_is_large")
    assert scored(image, true) == pytest.approx(whole)


@pytest.mark.parametrize("shape", [(200, 240), pytest.param((20, 80, 90), marks=pytest.mark.slow)])
def test_a_run_reads_only_windows_and_is_tuned_where_the_objects_are(shape, monkeypatch, request):
    true = np.zeros(shape, int)
    true[..., 50:, :] = balls(true[..., 50:, :].shape, 40, 6)
    along = "Z" if len(shape) == 3 else None
    whole = instances.read(pairs_of(image := picture(true), true), "auto", "background", along)
    request.getfixturevalue("all_is_large")
    monkeypatch.setattr(grid, "BLOCK_PIXELS", 2**15 if along else 2**12)
    found = instances.read(pairs := pairs_of(image, true), "auto", "background", along)
    assert found[2:] == pytest.approx(whole[2:], rel=0.15)
    assert list(found.labelled.held.values()) == list(whole.labelled.held.values())
    size = (4, 8, 8) if along else 12
    with nk.preset("instances", pairs, blank="background", steps=1, size=size, batch_size=2) as run:
        run.fit(progress=False)
        assert not np.isnan(run.history["validation/recall"][-1])


@pytest.mark.usefixtures("all_is_large")
def test_blank_slices_and_pages_of_a_volume_are_judged_from_windows(monkeypatch):
    monkeypatch.setattr(census, "MOST_VALUES", 4)
    true = balls((22, 64, 70), 40, 5)
    true[np.isin(true, true[[0, -1]])] = 0
    assert (
        len(instances.read(pairs_of(picture(true), true), "auto", "auto", "Z").labelled.images)
        == 22
    )
    for name, array in ("a.tif", picture(true)), ("b.tif", np.uint8(true)):
        tifffile.imwrite(name, array, photometric="minisblack")
    with pytest.warns(UserWarning, match="go on from page to page"):
        volumes.check_for_objects_across_pages(
            nk.get_pairs("a.tif", "b.tif", target_mode="labels"), None
        )
