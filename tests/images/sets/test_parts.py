"""Choosing the datasets of a file by name, and keeping that choice."""

import shutil
import unicodedata
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest

import nbkit as nk
from nbkit.batches import manifest
from nbkit.cli import main
from nbkit.cluster.protocol import serialize, store
from nbkit.images.sets import class_folders, lineage, names
from nbkit.presets import scenes
from nbkit.run.run import view_of
from tests.support import small
from tests.support.files import counts, identity, untrained, write
from tests.support.hdf5 import save

pytestmark = pytest.mark.usefixtures("in_tmp_path")


def marked(path, parts, shape=(20, 20)):
    """Write datasets that each hold their own position among `parts`."""
    return save(path, {name: np.full(shape, n, "u2") for n, name in enumerate(parts)})


def marks(images):
    return [int(images.stored_pixels(index).max()) for index in range(len(images))]


def labelled(folder="data", files="ab"):
    for seed, name in enumerate(files):
        raw = counts(24, 24, seed=seed, high=60000)
        save(f"{folder}/{name}.h5", {"raw": raw, "label": (raw > 30000).astype("u2")})


def why_not(source):
    with pytest.raises(ValueError, match="No images") as raised:
        nk.get_images(source, "L")
    return str(raised.value)


def test_all_datasets_come_by_name_and_are_held_out_apart():
    arrays = {name: counts(3, 20, 20, seed=n) for n, name in enumerate(["t10", "t2", "t1"])}
    save("data/a.h5", arrays, axes="zyx")
    marked("data/b.h5", ["only"])
    images = nk.get_images("data", "L")
    assert images.names == [*(f"a.h5/t{t}[{z}]" for t in (1, 2, 10) for z in range(3)), "b.h5"]
    assert scenes.find(images) == images.volumes() == [[0, 1, 2], [3, 4, 5], [6, 7, 8], [9]]
    assert [len(part) for part in nk.get_images("data/a.h5", "L").split(0.3)] == [6, 3]


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("t0/raw", [0]),
        ("t*/raw", [0, 2]),
        ("*/label", [1, 3]),
        ("t1/*", [3, 2]),
        ("**/x", [8]),
        ("more/", [8, 9]),
        ("a[1]", [4]),
        ("a[12]", [5]),
        ("é * ?.png", [6]),
        (unicodedata.normalize("NFD", "é * ?.png"), [6]),
        ("50% .h5", [7]),
    ],
)
def test_a_name_a_group_or_a_pattern_selects(selection, expected):
    parts = ["t0/raw", "t0/label", "t1/raw", "t1/label", "a[1]", "a1", "é * ?.png", "50% .h5"]
    parts += ["more/deep/x", "more/deeper/x 2"]
    marked("day [1]/a.h5", parts)
    for file in "day [1]/a.h5", "day [1]/*.h5", "**/a.h5":
        images = nk.get_images(f"{file}/{selection}", "L")
        assert marks(images) == expected
        assert [name.partition("a.h5/")[2] for name in images.names] == [parts[n] for n in expected]


@pytest.mark.parametrize(
    "arrays",
    [
        {"raw": counts(20, 20), "label": counts(20, 20)},
        {"em": counts(20, 20), "mito_GT": counts(20, 20)},
        {"x": counts(20, 20), "y": counts(20, 20)},
        {"em": counts(20, 20), "mito": counts(20, 20, dtype="u4")},
        {"em": counts(20, 20), "mito": np.pad(counts(1, 1).repeat(9, 0).repeat(9, 1), (5, 6))},
        {"a": counts(20, 20, 3), "b": counts(20, 20)},
    ],
)
def test_datasets_with_different_uses_are_listed_and_not_mixed(arrays):
    save("a.h5", {f"g/{name}": array for name, array in arrays.items()})
    for source in "a.h5", "a.h5/g", "a.h5/*", ".":
        message = why_not(source)
        for name, array in arrays.items():
            assert f"g/{name} ({array.dtype} of shape {array.shape})" in message
        assert "say which to use, as in 'a.h5/g/" in message


def test_labels_are_not_taken_for_the_images_that_a_link_stands_for():
    marked("a.h5", ["label"])
    with h5py.File("a.h5", "a") as file:
        file["raw"] = h5py.ExternalLink("b.h5", "raw")
    assert "say which to use, as in 'a.h5/raw'" in why_not("a.h5")


def test_a_name_that_is_not_there_gets_a_list():
    labelled()
    assert "no 'lables', but holds label (uint16 of shape (24, 24)), raw" in why_not(
        "data/a.h5/lables"
    )
    assert "Did you mean 'label'?" in why_not("data/a.h5/lables")
    marked("data/c.h5", ["other"])
    with pytest.warns(UserWarning, match=r"c\.h5 \(it has no 'raw', but holds other"):
        assert nk.get_images("data/*.h5/raw", "L").names == ["a.h5/raw", "b.h5/raw"]
    assert "no named scenes or datasets" in why_not(f"{write('a.npy', counts(9, 9))}/raw")
    with pytest.raises(FileNotFoundError, match=r"data/aa\.h5.*Did you mean 'a\.h5'"):
        nk.get_images("data/aa.h5/raw")


def test_lists_and_zips_select_too():
    for folder in "pq":
        marked(f"{folder}/a.h5", ["raw", "label"])
    images = nk.get_images(["p/a.h5/label", "q/a.h5/raw", "p/a.h5/raw", "q/a.h5/label"], "L")
    assert images.names == ["a.h5/label", "a (2).h5/raw", "a.h5/raw", "a (2).h5/label"]
    assert marks(images) == [1, 0, 0, 1]
    with zipfile.ZipFile("both.zip", "w") as archive:
        archive.write("p/a.h5")
        archive.write("q/a.h5")
    assert nk.get_images("both.zip/*/*.h5/raw", "L").names == ["p/a.h5/raw", "q/a.h5/raw"]
    assert nk.get_images("both.zip/q/a.h5/label", "L").names == ["q/a.h5/label"]


def test_a_folder_that_is_named_like_a_file_is_a_folder():
    for side in "xy":
        for name in "ab":
            write(f"{side}/scan.lif/{name}_{side}.tif", counts(9, 9))
    pairs = nk.get_pairs("x/*.lif/*.tif", "y", "L")
    assert pairs.targets.names == ["scan.lif/a_y.tif", "scan.lif/b_y.tif"]


@pytest.mark.parametrize(
    ("inputs", "targets"),
    [
        (["a.h5/raw", "b.h5/raw"], ["a.h5/label", "b.h5/label"]),
        (["a.h5/raw[0]", "a.h5/raw[1]"], ["a.h5/v/seg[0]", "a.h5/v/seg[1]"]),
        (["a.h5/raw", "b.h5/raw"], ["a_mask.png", "b_mask.png"]),
        (["a.h5/raw", "b.h5/raw"], ["a_gt.h5/exported", "b_gt.h5/exported"]),
        (["a.h5/t0/raw", "a.h5/t1/raw"], ["a.h5/t0/label", "a.h5/t1/label"]),
        (["a.h5/raw/1", "a.h5/raw/11"], ["a.h5/label/1", "a.h5/label/11"]),
        (["a.h5/raw_1", "a.h5/raw_2"], ["a_gt.h5/mask_1", "a_gt.h5/mask_2"]),
        (["a.lif/S 1", "a.lif/S 2", "b.lif"], ["a/S 1.tif", "a/S 2.tif", "b.tif"]),
        (["p.zarr/A/1/0", "p.zarr/A/2/0"], ["p.zarr/A/1/0/labels/n", "p.zarr/A/2/0/labels/n"]),
        (["a.ome.zarr", "b.ome.zarr"], ["a.ome.zarr/labels/n", "b.ome.zarr/labels/n"]),
        (["a.nii.gz", "b.nii"], ["a_seg.nii", "b_seg.nii.gz"]),
    ],
)
def test_partners_share_their_keys_and_no_others_do(inputs, targets):
    left, right = names.shared_keys(inputs, targets)
    assert left == right
    assert len(set(left)) == len(left)
    left, right = names.shared_keys(inputs, targets[:-1])
    assert left[-1] not in right


def test_raw_pairs_with_label_also_if_only_it_has_channels():
    for name in "ab":
        save(f"data/{name}.h5", {"raw": counts(2, 9, 20, 30), "label": counts(9, 20, 30)})
    pairs = nk.get_pairs("data/*.h5/raw", "data/*.h5/label", "auto", axes="CZYX")
    assert pairs.targets.names == [name.replace("raw", "label") for name in pairs.names]
    assert (len(pairs), pairs[0].shape, pairs.targets[0].shape) == (18, (20, 30, 2), (20, 30, 1))
    assert eval(lineage.as_code(pairs.lineage)).targets.names == pairs.targets.names
    with pytest.raises(ValueError, match="the same files"):
        nk.get_pairs("data/*.h5/raw", "data/?.h5/r*", "auto", axes="CZYX")


def test_two_files_that_are_named_outright_pair_by_their_datasets():
    marked("one.h5", ["t0/raw", "t1/raw", "t2/raw"])
    marked("two.h5", ["gt/t2", "gt/t1", "gt/t0"])
    pairs = nk.get_pairs("one.h5", "two.h5/gt", "L")
    assert marks(pairs.targets) == [2, 1, 0]
    assert marks(eval(lineage.as_code(pairs.lineage)).targets) == [2, 1, 0]
    assert marks(nk.get_pairs("one.h5/t0/raw", "two.h5/gt/t1", "L").targets) == [1]
    with pytest.raises(ValueError, match=r"no target for one\.h5/t2/raw"):
        nk.get_pairs("one.h5", "two.h5/gt/t[01]", "L")


def test_a_file_with_scenes_is_no_class():
    assert class_folders.folders_of(["cat/a.lif/1", "cat/b.lif/1", "dog/c.png"])[1] == "cat"
    assert class_folders.folders_of(["a.lif/1", "b.lif/1"]) == [None, None]


def test_a_checkpoint_keeps_the_selection_also_when_the_files_have_moved():
    labelled()
    run = untrained(pairs := nk.get_pairs("data/*.h5/raw", "data/*.h5/label", "L"))
    run.fit(steps=2, progress=False)
    run.save("run.nbkit")
    assert "data/*.h5/label'" in run.to_script("again.py")
    loaded = nk.Run.load("run.nbkit")
    images = view_of(loaded).recipe.data.images
    assert (marks(images), marks(images.targets)) == (marks(pairs), [1, 1])
    for each in run, loaded:
        each.fit(steps=2, progress=False)
    small.assert_same_weights(run, loaded)

    shutil.move("data", "moved")
    with pytest.raises(FileNotFoundError, match=r"a\.h5 is missing"):
        nk.Run.load("run.nbkit")
    moved = nk.get_pairs("moved/*.h5/raw", "moved/*.h5/label", "L")
    assert nk.Run.load("run.nbkit", data=nk.Crops(moved, 16, 4)).steps_done == 2
    hashes = [manifest.content_of(side)["entries"][0][1] for side in (moved, moved.targets)]
    assert hashes[0] != hashes[1]


def test_one_dataset_of_a_file_may_be_held_out_of_another():
    save("a.h5", {"t0": counts(20, 20), "t1": counts(20, 20, seed=1)})
    data = nk.Crops(nk.get_images("a.h5/t0", "L"), 16, 2)
    nk.Run(identity(), data, nk.Adam(), validation=nk.get_images("a.h5/t1", "L"))
    with pytest.warns(UserWarning, match="1 of its 2 samples in common"):
        nk.Run(identity(), data, nk.Adam(), validation=nk.get_images("a.h5/t?", "L"))


def test_a_worker_gets_each_file_once_with_the_selection():
    labelled()
    pairs = nk.get_pairs("data/*.h5/raw", "data/*.h5/label", "L")
    expected, size = marks(pairs), sum(path.stat().st_size for path in Path("data").iterdir())
    payload, blobs = serialize.pack(pairs), store.BlobStore(".")
    blobs.look_for = lambda wanted: wanted  # As on a machine that lacks the files.
    content = manifest.content_of(pairs.targets)
    store.transfer(payload, blobs)
    shutil.rmtree("data")
    arrived = serialize.unpack(payload.pickled, store=blobs)
    assert (marks(arrived), marks(arrived.targets), blobs.received) == (expected, [1, 1], size)
    assert manifest.content_of(arrived.targets) == content
    blobs._folder.cleanup()


def inside(path):
    with h5py.File(path) as file:
        return {name: int(file[name][:].max()) for name in file}


def test_a_result_has_what_was_selected_and_no_other_selection_replaces_it():
    marked("data/a.h5", ["raw", "label", "t1", "t2"])
    model = identity()
    assert model.restore("data/*.h5/raw", "out").written == ["a.h5"]
    assert model.restore("data/a.h5/raw", "out").skipped == ["a.h5"]
    with pytest.warns(UserWarning, match=r"the result for \.\./data/a\.h5/raw: give another"):
        assert not model.restore("data/a.h5/label", "out").written
    assert inside("out/a.h5") == {"raw": 0}
    model.restore(["data/a.h5/t*", "data/a.h5/label"], "several")
    assert inside("several/a.h5") == {"label": 1, "t1": 2, "t2": 3}
    model.restore(nk.get_images("data/a.h5/t?", "L")[1:], "last")
    assert inside("last/a.h5") == {"t2": 3}
    with pytest.raises(ValueError, match=r"would overwrite the input a\.h5"):
        model.restore("data/a.h5/raw", "data")
    assert model.predict("data/a.h5/t2").max() == pytest.approx(3 / 65535)
    with pytest.raises(ValueError, match="predict takes one image, but got 2"):
        model.predict("data/a.h5/t*")


@pytest.mark.parametrize(
    ("inputs", "targets"), [("data/*.h5/raw", "data/*.h5/label"), ("data/a.h5/raw", "b.h5/label")]
)
@pytest.mark.slow
def test_the_command_line_takes_a_selection(inputs, targets):
    labelled(files="abc")
    shutil.copy("data/a.h5", "b.h5")
    options = ["--task=segment", f"--targets={targets}", "--size=16", "--steps=2"]
    assert main(["train", inputs, *options, "--directory=run"]) == 0
    assert main(["restore", "run", inputs, "out"]) == 0
    assert list(inside("out/a.h5")) == ["raw"]


@pytest.mark.parametrize(
    ("axes", "shape", "label_axes"),
    [
        ("xy", (20, 20), "xy"),
        ("xy", (20, 24), "yx"),
        ("xyz", (20, 20, 20), "xyz"),
        ("zyx", (5, 20, 24), "zyx"),
        ("czxy", (2, 5, 20, 20), "zxy"),
        ("zyxc", (5, 20, 24, 1), "zyxc"),
    ],
)
def test_a_label_without_attributes_has_the_axes_of_its_image(axes, shape, label_axes):
    raw = counts(*shape, low=0, high=200)
    if "c" in axes:
        raw = raw.take([0] * shape[axes.index("c")], axes.index("c"))
    label = np.einsum(f"{axes}->{label_axes}", raw) // (raw.shape[0] if axes[0] == "c" else 1)
    with h5py.File("a.h5", "w") as file:
        file["raw"], file["label"] = raw, label
        file["raw"].attrs["axes"] = axes
    pairs = nk.get_pairs("a.h5/raw", "a.h5/label", "auto", target_mode="labels")
    crops = nk.Crops(nk.get_images("a.h5/raw", "auto"), 8, 1, targets="a.h5/label")
    for each in pairs, eval(lineage.as_code(pairs.lineage)), crops.images:
        for index in range(len(each)):
            image, mask = (side.stored_pixels(index) for side in (each, each.targets))
            np.testing.assert_array_equal(mask[..., 0], image[..., 0])


def test_masks_beside_an_array_of_colour_pictures_need_no_axes():
    photos = counts(6, 20, 24, 3, low=0, high=200, dtype="u1")
    save("a.h5", {"images": photos, "masks": photos[..., 0]})
    pairs = nk.get_pairs("a.h5/images", "a.h5/masks", target_mode="labels")
    np.testing.assert_array_equal(pairs.targets.stored_pixels(4)[..., 0], photos[4, ..., 0])


def test_files_of_one_name_are_paired_by_their_folders():
    for case in 1, 2, 10:
        write(f"cases/{case}/imaging.png", np.full((8, 8), case, "u1"))
        write(f"cases/{case}/segmentation.png", np.full((8, 8), case + 100, "u1"))
    pairs = nk.get_pairs("cases/*/imaging.png", "cases/*/segmentation.png", "L")
    assert (marks(pairs), marks(pairs.targets)) == ([1, 2, 10], [101, 102, 110])


def test_messages_are_short_and_name_both_sides():
    labelled(files="abc")
    assert why_not("data").count("say which to use") == 1
    marked("b.h5", ["raw", "labels/cells", "labels/nuclei"])
    with pytest.raises(ValueError, match=r"no target for b\.h5/raw, and no input for b\.h5/labels"):
        nk.get_pairs("b.h5/raw", "b.h5/labels")


def test_open_datasets_and_groups_are_not_taken_for_lists():
    write("raw/a.png", counts(20, 24, low=0, high=200, dtype="u1"))
    save("a.h5", {"raw": counts(20, 24, 3, low=0, high=200, dtype="u1")})
    with h5py.File("a.h5") as file:
        for source in file, file["raw"], [file["raw"]]:
            with pytest.raises(TypeError, match=r"takes no (File|Dataset)\. Give its path"):
                nk.get_images(source)
