"""The preset "segment" reads masks as people save them, or says which argument settles them."""

import shutil

import numpy as np
import pytest
import tifffile
from PIL import Image
from scipy import ndimage

import nbkit as nk
from nbkit.run import view_of
from tests.support import small
from tests.support.cells import cells, photon_counts, scribbles
from tests.support.files import write
from tests.support.marks import first_quick

pytestmark = pytest.mark.usefixtures("in_tmp_path")

PICTURES, LABELS = cells(4)
IMAGES, FILLED = photon_counts(PICTURES, 100), np.uint8(LABELS > 0)
OPAQUE = np.full_like(LABELS, 255)
COLOURS = np.uint8([[0, 0, 0], [255, 0, 0], [0, 0, 255]])


def segment(masks, suffix="png", images=IMAGES, saving=None, **options):
    for index, (image, mask) in enumerate(zip(images, masks, strict=True)):
        write(f"in/{index}.tif", image), write(f"masks/{index}.{suffix}", mask, **saving or {})
    return nk.preset("segment", "in", targets="masks", steps=2, size=16, **options)


def learnt(run):
    """Return the classes' names, and the training and held-out targets in the order of names."""
    recipe, found = view_of(run).recipe, {}
    for data in filter(None, [recipe.data, recipe.validation]):
        found |= dict(
            zip(data.images.names, (y[..., 0] for _, y in data.whole_pairs()), strict=True)
        )
    return recipe.data.preprocessing.targets.class_names, np.stack(
        [found[n] for n in sorted(found)]
    )


def with_opacity(paint, opacity):
    return np.concatenate([paint.reshape(*opacity.shape, -1), opacity[..., None]], axis=-1)


@pytest.mark.parametrize(
    ("masks", "names"),
    [
        (COLOURS[LABELS], ["#000000", "#ff0000", "#0000ff"]),
        (with_opacity(COLOURS[LABELS], OPAQUE), ["#000000", "#ff0000", "#0000ff"]),
        (with_opacity(np.stack([LABELS] * 3, -1), OPAQUE), ["0", "1", "2"]),
        (with_opacity(COLOURS[LABELS.clip(1)], 128 * FILLED), ["#000000", "#ff0000", "#0000ff"]),
    ],
    ids=["rgb", "opaque rgba", "grey as rgba", "a half-opaque layer"],
)
def test_each_colour_is_a_class(masks, names):
    found, targets = learnt(segment(masks))
    assert sorted(found) == sorted(names)
    np.testing.assert_array_equal(np.array(found)[np.intp(targets)], np.array(names)[LABELS])


def test_grey_with_opacity_keeps_its_numbers():
    names, targets = learnt(segment(with_opacity(LABELS, OPAQUE)))
    assert names == ["0", "1", "2"]
    np.testing.assert_array_equal(targets, LABELS)


def test_results_scores_checkpoints_and_scripts_have_the_masks_own_colours():
    run = segment(COLOURS[LABELS], classes=["#0000ff", "#000000", "#ff0000"])
    run.fit(progress=False)
    names = [key for key in run.evaluate() if key.startswith("iou/")]
    assert names == ["iou/#0000ff", "iou/#000000", "iou/#ff0000"]
    run.save("run.nbkit")
    nk.load_model("run.nbkit").restore("in/0.tif", "out")
    expected = COLOURS[[2, 0, 1]][run.predict("in/0.tif").argmax(axis=2)]
    np.testing.assert_array_equal(tifffile.imread("out/0.tif"), expected)
    exec(run.to_script(), scope := {})
    small.assert_same_weights(scope["run"], run)


def test_a_clear_layer_is_unlabelled_beside_black_paint_even_where_a_mask_has_none():
    drawn = scribbles(FILLED)
    drawn[1][drawn[1] == 1] = 0
    names, targets = learnt(segment(with_opacity(COLOURS[drawn // 2], np.uint8(255 * (drawn > 0)))))
    assert names == ["#ff0000", "#000000"]
    np.testing.assert_array_equal(targets, np.float32([np.nan, 1, 0])[drawn])


@pytest.mark.parametrize("quality", [30, 75, 100])
@pytest.mark.parametrize("channels", [1, 3])
def test_black_and_white_jpegs_are_black_and_white(quality, channels):
    masks = np.stack([255 * FILLED] * channels, -1).squeeze()
    names, targets = learnt(segment(masks, "jpg", saving={"quality": quality}))
    assert names == ["0", "255"]
    assert (targets == FILLED).mean() > 0.999


@pytest.mark.parametrize(
    ("shades", "classes"),
    [(np.uint8([0, 128, 255]), [0, 128, 255]), (COLOURS, ["#000000", "#ff0000", "#0000ff"])],
)
def test_other_jpegs_need_their_classes(shades, classes):
    with pytest.raises(ValueError, match=r"0\.jpg is a JPEG.*classes="):
        segment(shades[LABELS], "jpg")
    assert (learnt(segment(shades[LABELS], "jpg", classes=classes))[1] == LABELS).mean() > 0.98


def test_smoothed_edges_go_to_the_nearer_side():
    smooth = np.uint8(ndimage.gaussian_filter(255.0 * FILLED, 0.7, axes=(1, 2)).round())
    names, targets = learnt(segment(smooth))
    assert names == ["0", "255"]
    np.testing.assert_array_equal(targets, smooth > 127)


def test_smoothed_colours_and_lossy_webp():
    labels, images = (side.repeat(3, 1).repeat(3, 2) for side in (LABELS, IMAGES))
    smooth = ndimage.gaussian_filter(np.float32(COLOURS[labels]), 0.6, axes=(1, 2)).round()
    with pytest.warns(UserWarning, match="taken for smoothed edges"):
        names, targets = learnt(segment(np.uint8(smooth), images=images))
    assert names == ["#000000", "#ff0000", "#0000ff"]
    assert (targets == labels).mean() > 0.995
    shutil.rmtree("masks")
    names, targets = learnt(segment(255 * FILLED, "webp"))
    assert (names, (targets == FILLED).mean()) == (["0", "255"], 1)


def test_regions_that_surround_each_other_or_fill_the_image_are_no_objects():
    y, x = np.mgrid[-32:32, -32:32]
    for mask in (3 - np.hypot(y, x) // 8).clip(0), 2 * (y < 0) + (x < 0):
        assert learnt(segment([np.uint8(mask)] * 4))[0] == ["0", "1", "2", "3"]


def test_stray_pixels_make_no_class():
    masks = 255 * FILLED
    masks[2, 0, :3] = 3, 200, 254
    with pytest.warns(UserWarning, match=r"other values on 3 of their pixels, such as 3 in 2\.png"):
        names, targets = learnt(segment(masks))
    assert names == ["0", "255"]
    np.testing.assert_array_equal(targets, masks > 127)
    masks = FILLED.copy()
    masks[2, 0, 0] = 7
    with pytest.warns(UserWarning, match="7 on only 1 of their pixels.*unlabelled"):
        names, targets = learnt(segment(masks))
    assert (names, np.argwhere(np.isnan(targets)).tolist()) == (["0", "1"], [[2, 0, 0]])


def test_a_patch_of_another_value_does_not_make_the_objects_unlabelled():
    masks = 255 * FILLED
    masks[2, :12, :12] = 3
    with pytest.raises(ValueError, match=r"2\.png holds 3.*ignore=3"):
        segment(masks)
    assert learnt(segment(masks, ignore=3))[0] == ["0", "255"]


def test_a_thin_shade_is_a_class_and_a_region_that_is_not_listed_is_refused():
    masks = 255 * FILLED
    masks[:, 30, :20] = 128
    assert learnt(segment(masks))[0] == ["0", "128", "255"]
    masks[:, :12, :12] = 128
    with pytest.raises(ValueError, match="has the value 128, which is not one of the classes"):
        segment(masks, classes=[0, 255])
    masks[:, :12, :12], masks[:, ::2, ::2] = 0, 40
    with pytest.raises(ValueError, match="has the value 40, which is not one of the classes"):
        segment(masks, classes=[0, 255])


@pytest.mark.parametrize(("dtype", "value"), [("i2", -1), ("i4", -100), ("u2", 65535), ("u1", 255)])
def test_the_usual_values_for_unlabelled_pixels(dtype, value):
    masks = LABELS.astype(dtype)
    masks[:, 20:40] = value
    names, targets = learnt(segment(masks, "tif"))
    assert names == ["0", "1", "2"]
    np.testing.assert_array_equal(targets, np.where(masks == value, np.nan, LABELS))
    assert str(value) in learnt(segment(masks, "tif", ignore=None))[0]


def test_minus_one_is_a_class_if_there_is_only_one_other():
    assert learnt(segment(2 * np.int8(FILLED) - 1, "tif"))[0] == ["-1", "1"]


def test_the_paper_of_scribbles_is_asked_about():
    drawn = scribbles(FILLED)
    with pytest.raises(ValueError, match=r"0 covers 95\.3% of the masks.*ignore=0"):
        segment(drawn)
    assert learnt(segment(drawn, ignore=0))[0] == ["1", "2"]
    assert learnt(segment(drawn, classes=[1, 2]))[0] == ["1", "2"]
    assert learnt(segment(drawn, ignore=None))[0] == ["0", "1", "2"]
    on_white = np.uint8([[255, 255, 255], [255, 0, 0], [0, 255, 0]])[drawn]
    with pytest.raises(ValueError, match="ignore='#ffffff'"):
        segment(on_white)
    assert learnt(segment(on_white, ignore="#ffffff"))[0] == ["#00ff00", "#ff0000"]


@pytest.mark.parametrize("kind", ["points", "dabs", "a corner", "broad strokes"])
def test_labels_of_any_shape_that_end_where_nothing_does_are_asked_about(kind):
    y, x = np.mgrid[: FILLED.shape[1], : FILLED.shape[2]]
    is_drawn = {
        "points": (y % 7 == 3) & (x % 7 == 3),
        "dabs": np.hypot(y % 21 - 10, x % 21 - 10) < 4,
        "a corner": (y < 22) & (x < 22),
        "broad strokes": y % 16 < 4,
    }[kind]
    with pytest.raises(ValueError, match=r"may be unlabelled or the background.*ignore=0"):
        segment(is_drawn * (FILLED + 1))


@pytest.mark.parametrize("box", [np.s_[:, 8:44, 10:46], np.s_[:, :56, :56]])
def test_what_lies_around_one_large_labelled_box_is_asked_about(box):
    drawn = np.zeros_like(FILLED)
    drawn[box] = FILLED[box] + 1
    with pytest.raises(ValueError, match=r"0 lies around a box.*ignore=0"):
        segment(drawn)
    assert learnt(segment(drawn, ignore=0))[0] == ["1", "2"]
    assert learnt(segment(drawn, ignore=None))[0] == ["0", "1", "2"]
    assert learnt(segment(drawn, images=photon_counts(0.1 + drawn, 100)))[0] == ["0", "1", "2"]


def test_fibres_of_two_kinds_are_no_broad_scribbles():
    y = np.mgrid[:64, :64][0]
    masks = np.uint8([(y % 16 < 4) * (1 + (y < 32))] * 4)
    assert learnt(segment(masks, images=photon_counts(0.1 + masks, 100)))[0] == ["0", "1", "2"]


def test_scribbles_on_the_objects_alone_are_pointed_out():
    with pytest.warns(UserWarning, match="scribble on the background too"):
        segment(np.uint8(scribbles(FILLED) == 2))


def discs(counts, radii=lambda number: 5):
    """Return bright discs at random places, and masks that number them."""
    rng, (y, x) = np.random.default_rng(0), np.mgrid[:64, :64]
    masks = np.zeros((len(counts), 64, 64), np.uint8)
    for mask, count in zip(masks, counts, strict=True):
        for number, place in enumerate(rng.permutation(16)[:count], 1):
            distance = np.hypot(y - 8 - 16 * (place // 4), x - 8 - 16 * (place % 4))
            mask[distance <= radii(number) + rng.random() / 2] = number
    return photon_counts(0.1 + (masks > 0), 100), masks


@pytest.mark.parametrize("counts", [[2], [2, 2, 2], [3], [1, 3, 2, 4], [5, 5, 5], [16, 12]])
def test_masks_that_number_their_objects_are_refused(counts):
    images, masks = discs(counts)
    with pytest.raises(ValueError, match=r"number single objects.*classes=\[0, 1, 2"):
        segment(masks, images=images)
    names, _ = learnt(segment(masks, images=images, classes=range(max(counts) + 1)))
    assert len(names) == max(counts) + 1


def test_small_objects_of_several_kinds_are_classes_without_a_word():
    images, masks = discs([3] * 4, radii=lambda number: 2 * number + 1)
    assert learnt(segment(masks, images=images))[0] == ["0", "1", "2", "3"]
    images, masks = discs([6] * 4, radii=lambda number: 3)
    assert learnt(segment((masks + 2) // 3, images=images))[0] == ["0", "1", "2"]


def test_pictures_are_no_masks(rng):
    with pytest.raises(ValueError, match="change from one pixel to the next"):
        segment(rng.integers(0, 256, LABELS.shape, np.uint8))


def used(run):
    recipe = view_of(run).recipe
    return sorted(recipe.data.images.names + recipe.validation.images.names)


@pytest.mark.parametrize("drawn", first_quick([[1, 5, 8], [0, 1, 2, 3, 4, 5]]))
@pytest.mark.parametrize("as_files", [False, True])
def test_blank_slices_among_drawn_ones_are_unlabelled(drawn, as_files):
    pictures, labels = cells(10, 32)
    masks = np.zeros_like(labels)
    masks[drawn] = 255 * (labels[drawn] > 0)
    name = "a_z{}.tif" if as_files else "a.tif[{}]"
    for folder, stack in ("in", photon_counts(pictures, 50)), ("masks", masks):
        for z, part in enumerate(stack) if as_files else [("", stack)]:
            write(f"{folder}/{name.format(z).removesuffix('[]')}", part)

    def make(**options):
        return nk.preset("segment", "in", targets="masks", size=16, **options)

    with pytest.warns(UserWarning, match=f"{10 - len(drawn)} of 10 slices are blank"):
        (first := make(directory="run")).step()
    first.close()
    again = make(directory="run")
    assert (again.steps_done, used(again)) == (1, list(map(name.format, drawn)))
    assert used(make(blank="unlabelled")) == used(again)
    assert len(used(make(blank="background"))) == 10


def test_the_blank_slices_beyond_an_object_are_background():
    z, y, x = np.mgrid[-6:6, -16:16, -16:16]
    ball = np.uint8(np.sqrt((3 * z) ** 2 + y**2 + x**2) < 13)
    stack, masks = write("a.tif", photon_counts(0.2 + ball, 50)), write("b.tif", ball)
    assert len(used(nk.preset("segment", stack, targets=masks))) == 12


def test_blank_masks_of_separate_images_are_read_by_what_the_images_show(rng):
    masks = FILLED * np.uint8([1, 1, 1, 0])[:, None, None]
    with pytest.warns(UserWarning, match=r"1 of the 4 masks are blank although.*3\.png"):
        assert used(segment(masks)) == ["0.tif", "1.tif", "2.tif"]
    masks[1:] = 0
    assert len(used(segment(masks, images=photon_counts(0.2 + masks, 100)))) == 4
    with pytest.warns(UserWarning, match="3 of the 4 masks are blank.*blank='unlabelled'"):
        segment(masks, images=rng.integers(0, 256, masks.shape, np.uint8))


def test_masks_that_disagree_on_their_numbers_are_refused():
    with pytest.raises(ValueError, match="as if 255 marked the objects"):
        segment(FILLED * np.uint8([1, 255, 1, 255])[:, None, None])
    for index, palette in enumerate([[0, 0, 0, 255, 0, 0], [255, 0, 0, 0, 0, 0]]):
        mask = Image.fromarray(FILLED[index] ^ index)
        mask.putpalette(palette)
        mask.save(f"image {index}.png")
    with pytest.raises(ValueError, match="store the same colour as different numbers"):
        nk.preset("segment", list(IMAGES[:2]), targets="*.png")


def test_masks_of_two_bit_depths_are_not_two_classes():
    masks = [
        mask * peak
        for mask, peak in zip(FILLED, [np.uint8(255), np.uint16(65535)] * 2, strict=True)
    ]
    with pytest.raises(ValueError, match="Save all masks at one bit depth"):
        segment(masks)


@pytest.mark.parametrize("more", [{}, {"ignore": 7}])
def test_pairs_leaves_out_the_slices_that_were_not_drawn_and_goes_on_with_the_same(more):
    drawn = np.zeros((12, *FILLED.shape[1:]), np.uint8)
    drawn[[1, 6, 11]] = FILLED[[1, 2, 3]] * np.uint8([255, 1, 255])[:, None, None]
    drawn[1, :4] = more.get("ignore", 0)
    write("in.tif", np.concatenate([IMAGES] * 3)), write("masks.tif", drawn)

    def used(**options):
        with nk.preset("pairs", "in.tif", targets="masks.tif", steps=2, **more, **options) as run:
            run.fit(progress=False)
            return len(learnt(run)[1])

    with pytest.warns(UserWarning, match="9 of 12 slices are blank"):
        assert used(directory="run") == 3
    assert used(directory="run") == 3
    assert used(blank="background") == 12


@pytest.mark.parametrize("kind", ["jpg", "stray"])
def test_pairs_points_out_masks_that_it_takes_as_pictures(kind):
    masks = 255 * FILLED
    masks[2, 0, 0] = 1
    for index, (image, mask) in enumerate(zip(IMAGES, masks, strict=True)):
        write(f"in/{index}.tif", image)
        write(f"masks/{index}.{'jpg' if kind == 'jpg' else 'png'}", mask)
    with pytest.warns(UserWarning, match="looks like a mask.*'segment'"):
        nk.preset("pairs", "in", targets="masks", steps=2)


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_pairs_refuses_class_numbers_unless_they_are_to_be_normalised(dtype):
    (
        write("in.tif", np.concatenate([IMAGES] * 2)),
        write("to.tif", np.vstack([LABELS] * 2).astype(dtype)),
    )
    with pytest.raises(ValueError, match=r"numbers 0 to 2.*'segment'.*normalize="):
        nk.preset("pairs", "in.tif", targets="to.tif")
    nk.preset("pairs", "in.tif", targets="to.tif", normalize="percentile")


def pairs_with(target):
    write("in.tif", IMAGES[0]), write("to.tif", target)
    return nk.preset("pairs", "in.tif", targets="to.tif")


SQUARES = np.kron(np.arange(1, 37).reshape(6, 6), np.pad(np.ones((8, 8), int), 1))
NUMBERED = np.pad(SQUARES, 2)


@pytest.mark.parametrize("dtype", ["u1", "u2", "i4", "f4"])
def test_pairs_refuses_masks_that_number_many_objects(dtype):
    with pytest.raises(ValueError, match=r"numbers 0 to 36.*objects.*'segment'.*normalize="):
        pairs_with(NUMBERED.astype(dtype))


@pytest.mark.parametrize(
    "picture",
    [100 * NUMBERED, np.tile(np.arange(4, 68) // 4, (64, 1)) * (np.arange(64) >= 8)[:, None]],
    ids=["flat intensities", "a ramp"],
)
def test_pairs_takes_pictures_that_have_flat_regions(picture):
    pairs_with(picture.astype(np.uint16))
