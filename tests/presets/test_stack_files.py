"""Presets on stacks and their labels, as other programs save them."""

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.scoring.preview import previews_of
from tests.support.objects import balls, picture

pytestmark = pytest.mark.usefixtures("in_tmp_path")
LABELS = np.uint16(balls((16, 24, 24), 6, 5))


def saved(name, array, axes="ZYX"):
    tifffile.imwrite(name, array, imagej=bool(axes), metadata={"axes": axes} if axes else {})
    return name


def preset(labels=LABELS, task="instances", **options):
    files = saved("a.tif", picture(labels)), saved("b.tif", labels, None)
    return nk.preset(task, files[0], targets=files[1], validation=None, **options)


def test_evaluate_refuses_to_score_a_stack_plane_by_plane():
    run, files = preset(), (saved("plain.tif", picture(LABELS), None), "b.tif")
    with pytest.raises(ValueError, match=r"plain.tif has the axes QYX and no Z.*axes='ZYX'"):
        run.evaluate(nk.get_pairs(*files, "auto", target_mode="labels"))
    scores = run.evaluate(nk.get_pairs(*files, "auto", target_mode="labels", axes="ZYX"))
    assert scores["true_objects"] == LABELS.max()


@pytest.mark.parametrize("deep", [1, 2])
def test_planes_and_thin_stacks_among_deep_ones_are_not_held_out(deep, rng, tmp_path):
    for number, depth in enumerate([20] * deep + [1, 1, 1, 2, 3]):
        saved(f"{number}.tif", rng.integers(256, size=(depth, 24, 24), dtype=np.uint8))
    held_out = view_of(nk.preset("denoise", tmp_path)).recipe.validation.images
    assert len(held_out) >= 4
    assert {int(name[0]) for name in held_out.names} <= set(range(deep))


@pytest.mark.parametrize("fill", [255, 65535])
def test_slices_that_are_filled_in_are_unlabelled_and_no_object(fill):
    labels = np.where(LABELS == 1, fill, LABELS).astype(np.uint16)
    labels[8:] = fill
    run = preset(labels)
    scores = run.evaluate(nk.get_pairs("a.tif", "b.tif", "auto", target_mode="labels"))
    assert (scores["labelled"], scores["true_objects"]) == (0.5, len(np.unique(labels[:8])) - 1)


@pytest.mark.parametrize("task", ["instances", "segment"])
def test_the_slices_above_and_below_a_layer_of_cells_are_background(task):
    z, y, x = np.ogrid[-15:15, -12:12, 0:24]
    labels = np.uint16(z**2 + y**2 + (x % 12 - 6) ** 2 < 26)
    labels[..., 12:] *= 2 if task == "instances" else 1
    assert np.count_nonzero(labels.any(axis=(1, 2))) == 11
    assert len(view_of(preset(labels, task)).recipe.data.images.labelled()) == 30


@pytest.mark.parametrize("name", ["b.npy", "b.tif"])
def test_labels_whose_slices_pass_for_channels_get_a_remedy_that_works(name):
    np.save("b.npy", LABELS)
    tifffile.imwrite("b.tif", LABELS, imagej=True)
    images = saved("a.tif", np.stack([picture(LABELS)] * 2, axis=1), "ZCYX")
    with pytest.raises(ValueError, match=r"labels have none.*'ZCYX' if the images have channels"):
        nk.preset("instances", images, targets=name)
    run = nk.preset("instances", images, targets=name, axes="ZCYX", validation=None)
    assert view_of(run).recipe.data.x_shape == (*LABELS.shape, 2)


def test_a_small_volume_is_shown_and_its_objects_are_tallied_once():
    recipe = view_of(preset()).recipe
    x, y, names = previews_of(recipe, recipe.data.applied_to(recipe.data.images, "held out"), 4)
    assert (x.shape[:-1], len(y), len(names)) == ((1, *LABELS.shape), 1, 1)


def test_a_plain_stack_whose_objects_cross_its_pages_gets_a_warning():
    images, labels = saved("a.tif", picture(LABELS), None), saved("b.tif", LABELS, None)
    with pytest.warns(UserWarning, match="counted once in every page"):
        nk.preset("instances", images, targets=labels, blank="background")
    nk.preset("instances", images, targets=labels, blank="background", dims=2)
    unrelated = np.uint16([balls((24, 24), 3, 4, seed) for seed in range(16)])
    nk.preset("instances", images, targets=saved("c.tif", unrelated, None))
