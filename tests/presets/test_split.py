"""What a preset holds out shares no scene with what it trains on, and a stored run keeps it."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

import nbkit as nk
from nbkit.presets import scenes
from nbkit.run import view_of
from tests.support import small
from tests.support.files import write
from tests.support.marks import first_quick

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def volume(seed, depth=1):
    """Return slices of a texture that changes slowly, under one lighting for every seed."""
    texture = np.random.default_rng(seed).normal(size=(depth, 48, 48))
    texture = ndimage.gaussian_filter(texture, (2, 1, 1))
    return np.uint8((np.linspace(50, 200, 48) + 15 * texture / texture.std()).clip(0, 255))


def parts(*arguments, **options):
    recipe = view_of(nk.preset(*arguments or ("denoise", "in"), size=16, **options)).recipe
    return recipe.data.images.names, recipe.validation and recipe.validation.images.names


@pytest.fixture(params=["every image is compared", "too many to compare"])
def _any_size(request, monkeypatch):
    if "too many" in request.param:
        monkeypatch.setattr(scenes, "MOST_COMPARED", 0)


@pytest.mark.usefixtures("_any_size")
def test_copies_are_held_out_together():
    for index, (first, second) in enumerate(zip("abcde", "zyxwv", strict=True)):
        shutil.copy(write(f"in/{first}.tif", volume(index)[0]), f"in/{second}.tif")
    _, (first, second) = parts()
    assert Path("in", first).read_bytes() == Path("in", second).read_bytes()


def test_copies_that_were_compressed_or_enlarged_are_too():
    for index, name in enumerate("abcde"):
        write(f"in/{name}.tif", image := volume(index)[0])
        write(f"in/mailed/{name}.jpg", image, quality=95)
        write(f"in/poster/{name}.png", np.asarray(Image.fromarray(image).resize((96, 96))))
    _, held = parts()
    assert (len(held), len({Path(name).stem for name in held})) == (3, 1)


def test_flipped_turned_and_noisier_copies_are_too(rng):
    changes = np.copy, np.fliplr, np.rot90, lambda a: np.uint8(a + rng.normal(0, 2, a.shape))
    for index, name in enumerate("abcde"):
        for letter, change in zip("wxyz", changes, strict=True):
            write(f"in/{name}{letter}.png", change(volume(index)[0]))
    _, held = parts()
    assert (len(held), len({name[0] for name in held})) == (4, 1)


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("are_copies", [True, False])
def test_namesakes_in_other_folders_are_held_out_together_if_they_look_alike(are_copies):
    for index, name in enumerate("abcde"):
        write(f"in/raw/{name}.tif", volume(index)[0])
        write(f"in/mailed/{name}.jpg", volume(index if are_copies else 9 + index)[0], quality=95)
    assert [len(parts()[1]), len({Path(name).stem for name in parts()[1]})] == [1 + are_copies, 1]


def test_one_image_and_its_copy_give_no_validation_and_a_stack_and_its_copy_their_ends():
    shutil.copy(write("in/a.tif", volume(0)[0]), "in/b.tif")
    assert parts() == (["a.tif", "b.tif"], None)
    shutil.copy(write("in/a.tif", volume(0, 10)), "in/b.tif")
    assert parts()[1] == ["a.tif[9]", "b.tif[9]"]


@pytest.mark.usefixtures("_any_size")
@pytest.mark.parametrize("name", ["e{}_z{:03}_c1.tif", "movie {}/frame{}.png", "s{}-{:02}.tif"])
def test_slices_in_a_file_each_are_held_out_together(name):
    for stack in range(3):
        for z, image in enumerate(volume(stack, 10)):
            write(f"in/{name.format(stack, z)}", image)
    assert parts()[1] in [[name.format(stack, z) for z in range(10)] for stack in range(3)]


@pytest.mark.usefixtures("_any_size")
def test_of_the_only_series_the_end_is_held_out():
    for z, image in enumerate(volume(0, 20)):
        write(f"in/{z}.png", image)
    assert parts()[1] == ["18.png", "19.png"]


def test_series_that_are_numbered_straight_through_are_cut_where_the_scene_changes():
    for index, image in enumerate(np.concatenate([volume(stack, 8) for stack in range(3)])):
        write(f"in/{index}.png", image)
    assert parts()[1] in [[f"{i}.png" for i in range(first, first + 8)] for first in (0, 8, 16)]


@pytest.mark.usefixtures("_any_size")
def test_numbered_photos_are_no_series():
    for index in range(20):
        write(f"in/{'cat' if index % 2 else 'dog'}_{index:03}.png", volume(index)[0])
    assert parts()[1] == nk.get_images("in").split(0.1)[1].names


def test_both_parts_have_every_class_that_two_images_have_and_a_script_makes_them_again():
    for index in range(30):
        mask = np.zeros((48, 48), np.uint8)
        mask[:12] = 1
        mask[30:] = {3: 2, 4: 2, 11: 3, 12: 3, 20: 4, 21: 4, 25: 5, 26: 5, 29: 6}.get(index, 0)
        write(f"in/{index}.png", volume(index)[0]), write(f"masks/{index}.png", mask)
    run = nk.preset("segment", "in", targets="masks", size=16, steps=2)
    recipe = view_of(run).recipe
    train, held = (set(np.unique(d.images.targets)) for d in (recipe.data, recipe.validation))
    assert (train, held) == (set(range(7)), set(range(6)))
    run.fit(progress=False)
    exec(run.to_script(), scope := {})
    small.assert_same_weights(scope["run"], run)


@pytest.mark.parametrize("is_renamed", first_quick([False, True]))
def test_a_directory_keeps_the_split_classes_and_scaling_that_its_run_began_with(is_renamed):
    """The run is made as the release made it, which held out slices from amid a series."""
    for z, image in enumerate(volume(0, 12)):
        mask = np.uint8(255 * (image > 150) * (z < 4))
        mask[0, 0] = 3 * (z < 4)
        write(f"in/a_z{z}.tif", 9 * np.uint16(image)), write(f"masks/a_z{z}.png", mask)
    train, held = nk.get_pairs("in", "masks", "auto", target_mode="labels").split(0.3)
    chosen = {"classes": [0, 3], "ignore": 255, "blank": "background", "normalize": "percentile"}
    options = {"steps": 4, "size": 8, "batch_size": 2}
    whole = nk.preset("segment", train, validation=held, **chosen, **options)
    whole.fit(progress=False)
    with nk.preset("segment", train, validation=held, directory="run", **chosen, **options) as run:
        run.step(2)
    for path in list(Path().glob("*/a_z*")) * is_renamed:
        path.rename(path.with_name(f"new_{path.name}"))
    with nk.preset("segment", "in", targets="masks", directory="run", **options) as run:
        assert run.steps_done == 2
        run.fit(progress=False)
        small.assert_same_weights(run, whole)
        assert run.evaluate()["accuracy"] == whole.evaluate()["accuracy"]


def test_a_directory_refuses_an_added_image():
    for index in range(4):
        write(f"in/{index}.png", volume(index)[0])
    with nk.preset("denoise", "in", directory="run") as run:
        run.step()
    write("in/4.png", volume(4)[0])
    with pytest.raises(ValueError, match="holds a different run"):
        nk.preset("denoise", "in", directory="run")
