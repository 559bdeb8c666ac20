"""`save_labels` writes masks that `targets=` reads as the same labels."""

import shutil
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

import nbkit as nk
from nbkit.run import view_of
from nbkit.run.io import mask_files
from tests.support import painting, small
from tests.support.painting import FIRST, SECOND, drawn

NAMES = ["background", "cell", "never <painted>"]
SHAPE = 24, 28
FILES = Path(__file__).parents[2] / "files"


def grey(*shape):
    return np.random.default_rng(len(shape)).integers(0, 255, (*shape, *SHAPE), np.uint8)


def save_pictures(folder, *names):
    for name, pixels in zip(names, small.pictures(len(names)), strict=True):
        (folder / name).parent.mkdir(exist_ok=True, parents=True)
        Image.fromarray(pixels).save(folder / name)
    return folder


def subfolders(folder):
    return save_pictures(folder, "a.png", "day 2/a.png", "day 2/b.v2.jpg")


def turned_photo(folder):
    (exif := Image.Exif())[274] = 6
    Image.fromarray(small.pictures(1, 28, 24)[0]).save(folder / "a.jpg", exif=exif)
    return folder


def time_lapse(folder):
    tifffile.imwrite(folder / "a.ome.tif", grey(2, 3, 2), metadata={"axes": "TZCYX"})
    return folder / "a.ome.tif"


def some_slices(folder):
    tifffile.imwrite(folder / "a.tif", grey(6), imagej=True, metadata={"axes": "ZYX"})
    return nk.get_images(folder, "auto")[2:5]


def mrc(folder):
    mrcfile.write(folder / "a.mrc", grey(3).astype(np.float32))
    return folder


def datasets(folder, names=("t0/raw", "t1/raw")):
    with h5py.File(folder / "a.h5", "w") as file:
        for name in names:
            file[name] = grey()
    return folder


def zarr_arrays(folder):
    for name in "ab":
        zarr.save_array(folder / f"{name}.zarr", grey())
    return folder


SOURCES = [
    subfolders,
    turned_photo,
    time_lapse,
    some_slices,
    mrc,
    datasets,
    zarr_arrays,
    lambda folder: datasets(folder, ["raw"]),
    lambda folder: small.pictures(12),
    lambda folder: small.stack((3, *SHAPE)),
]


def preset(source, **arguments):
    return nk.preset("segment", source, size=8, batch_size=2, dims=2, validation=None, **arguments)


def read_all(run):
    view = view_of(run)
    known = view.recipe.label_set
    return [known.read(view.overrides.labels, index) for index in range(len(known.images))]


@pytest.mark.parametrize("make", SOURCES, ids=range(len(SOURCES)))
def test_the_masks_are_read_back_as_the_strokes(make, tmp_path, rng):
    (tmp_path / "in").mkdir()
    run = preset(source := make(tmp_path / "in"), classes=NAMES)
    expected = [np.full(SHAPE, -1) for _ in read_all(run)]
    for index in 0, len(expected) - 1, 0:
        run.label(index, strokes := painting.random_strokes(rng, SHAPE) + FIRST)
        expected[index] = drawn(expected[index], strokes)
    run.close()
    run.save_labels(tmp_path / "labels")
    again = preset(source, targets=tmp_path / "labels")
    assert again.classes == NAMES
    np.testing.assert_array_equal(read_all(again), expected)


def test_an_image_that_is_too_small_to_train_on_changes_no_other_mask(tmp_path):
    source = save_pictures(tmp_path / "in", "a.png", "b.png")
    Image.fromarray(small.pictures(1, 6, 6)[0]).save(source / "tiny.png")
    with pytest.warns(UserWarning, match="tiny.png"):
        run = preset(source, classes=NAMES)
    run.label("b.png", FIRST)
    run.save_labels(tmp_path / "labels")
    again = preset(source, targets=tmp_path / "labels")
    for found, painted in zip(read_all(again), read_all(run), strict=True):
        np.testing.assert_array_equal(found, painted)


def test_the_axes_that_are_given_for_an_image_do_not_turn_its_mask(tmp_path):
    cube = np.random.default_rng(0).integers(0, 255, (24, 24, 24), np.uint8)
    run = preset(cube, classes=NAMES, axes="YXZ")
    run.label(5, FIRST)
    run.save_labels(tmp_path)
    np.testing.assert_array_equal(
        read_all(preset(cube, targets=tmp_path, axes="YXZ")), read_all(run)
    )


@pytest.mark.parametrize(
    "classes",
    [
        [0, 255],
        [7, -2, 1000],
        ["#000000", "#ff0000"],
        ["#808000", "#ffffff"],
        {"leaf": "#00ff00", "sky": "#0000ff", "cloud": "#ffffff"},
    ],
    ids=str,
)
def test_classes_keep_their_values_and_colours(classes, tmp_path):
    run = preset(small.pictures(2), classes=classes)
    run.label(0, FIRST)
    run.label(1, [(0, 50, [(9, 9)])])
    run.save_labels(tmp_path)
    again = preset(small.pictures(2), targets=tmp_path)
    assert again.classes == run.classes
    assert view_of(again).recipe.label_set.colours == view_of(run).recipe.label_set.colours
    np.testing.assert_array_equal(read_all(again), read_all(run))


@pytest.mark.parametrize("largest", [mask_files.LARGEST_PAGE, 100])
def test_other_programs_see_the_strokes_over_the_loaded_mask(tmp_path, monkeypatch, largest):
    monkeypatch.setattr(mask_files, "LARGEST_PAGE", largest)
    monkeypatch.setattr(mask_files, "TILE", (16, 16))
    masks = [(image[..., 0] > 127).astype(np.uint8) for image in small.pictures()]
    run = painting.run(painting.crops(targets=masks))
    run.label(1, SECOND)
    run.save_labels(tmp_path)
    for index, strokes in enumerate([[], SECOND]):
        with Image.open(tmp_path / f"image {index}.tif") as image:
            expected = drawn(masks[index].astype(int), strokes) % 256
            np.testing.assert_array_equal(np.asarray(image), expected)


def test_named_classes_are_matched_with_those_of_a_stored_mask(tmp_path):
    shutil.copy(FILES / "labels-1/image 0.tif", tmp_path)
    run = preset(small.pictures(1), targets=tmp_path, classes=["dirt", "cell", "background"])
    expected = drawn(np.full(SHAPE, -1), [(2 - value, *rest) for value, *rest in FIRST])
    np.testing.assert_array_equal(read_all(run), [expected])


def test_masks_that_disagree_on_a_value_are_refused(tmp_path):
    for index, names in enumerate([("a", "b"), ("b", "a")]):
        run = painting.run(painting.crops(small.pictures(2), names))
        run.label(index, FIRST)
        run.save_labels(tmp_path / names[0])
    shutil.copy(tmp_path / "b/image 1.tif", tmp_path / "a")
    with pytest.raises(ValueError, match="0 stands for 'a' in some masks and for 'b'"):
        preset(small.pictures(2), targets=tmp_path / "a")


def test_only_a_runs_own_earlier_masks_are_replaced(tmp_path):
    run, other = painting.run(), painting.run()
    other.label(3, FIRST)
    for strokes in SECOND, FIRST:
        run.label(2, strokes)
        run.save_labels(tmp_path)
        run.undo_label()
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(FileExistsError, match=r"image 2\.tif is there already.*overwrite=True"):
        other.save_labels(tmp_path)
    assert before == {path: path.read_bytes() for path in tmp_path.iterdir()}
    run.save_labels(tmp_path)
    assert (tifffile.imread(tmp_path / "image 2.tif") == 255).all()
    for write in tifffile.imwrite, lambda path, array: path.write_text("notes"):
        write(tmp_path / "image 1.tif", grey())
        with pytest.raises(FileExistsError):
            run.save_labels(tmp_path)
    other.save_labels(tmp_path, overwrite=True)
    assert tifffile.imread(tmp_path / "image 3.tif").min() == 0


def test_the_runs_images_and_masks_are_never_replaced(tmp_path):
    run = preset(save_pictures(tmp_path / "in", "a.tif"), classes=NAMES)
    run.label(0, FIRST)
    run.save_labels(tmp_path / "masks")
    run = preset(tmp_path / "in", targets=tmp_path / "masks")
    for folder in "in", "masks":
        with pytest.raises(ValueError, match="reads its images or masks from"):
            run.save_labels(tmp_path / folder, overwrite=True)


def test_images_whose_masks_would_have_one_name_each_get_a_file(tmp_path):
    run = preset(save_pictures(tmp_path / "in", "a.png", "A.bmp"), classes=NAMES)
    run.save_labels(tmp_path / "masks")
    assert len({path.name.lower() for path in (tmp_path / "masks").iterdir()}) == 2
