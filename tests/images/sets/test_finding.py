"""Which files are inputs: each that could be an image is read once, or named."""

import os
import shutil
import zipfile
from pathlib import Path

import mrcfile
import numpy as np
import pytest

import nbkit as nk
from nbkit.images.sets.pairs import labelled_pairs
from nbkit.run import view_of
from tests.support.files import counts, identity, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")
PIXELS = counts(20, 24, high=256, dtype="u1")


def put(name, content=bytes(2000)):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content)


@pytest.mark.parametrize("source", ["in", "in/**", "in/**/*", "in/*", "in.zip"])
def test_files_that_could_be_images_are_named_and_others_are_not(source):
    write("in/a.png", PIXELS)
    unread = ["b.DCM", "c.h5", "d.nii.gz", "e.vendor", "f.ome.zarr", "g.zip"]
    for name in [*unread[:4], "f.ome.zarr/0/0.0", "f.ome.zarr/0/0.1", "run.nbkit", "Thumbs.db"]:
        put(f"in/{name}")
    put("in/notes.md", b"# Notes\n" * 300)
    for name, member in ("in/g.zip", "1.tif"), ("in/RoiSet.zip", "1.roi"):
        with zipfile.ZipFile(name, "w") as archive:
            archive.writestr(member, bytes(2000))
    with zipfile.ZipFile("in.zip", "w") as archive:
        for path in Path("in").rglob("*"):
            archive.write(path, path.relative_to("in"))
    with pytest.warns(UserWarning, match=r"Left out 6 images: b\.DCM \(nbkit does not read DICOM"):
        images = nk.get_images(source)
    assert (images.names, list(images.skipped)) == (["a.png"], unread)
    with pytest.warns(UserWarning, match="Could not restore"):
        assert list(identity().restore(source, "out").failed) == unread


def test_a_zarr_store_is_known_by_its_marker_too():
    put("plate/zarr.json", b"{}"), put("plate/c/0/0")
    with pytest.raises(ValueError, match=r"plate \(its metadata is damaged"):
        nk.get_images("plate")


def test_a_folder_that_cannot_be_listed_is_named(monkeypatch):
    write("in/a.png", PIXELS), write("in/locked/b.png", PIXELS)
    scandir = os.scandir

    def refusing(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    with pytest.warns(UserWarning, match=r"locked \(permission denied"):
        nk.get_images("in")


@pytest.mark.parametrize("source", ["in", "in/**", "in/**/*.png", "in/**/**/*.png"])
def test_links_that_lead_back_up_give_no_image_twice(source):
    write("in/a.png", PIXELS), write("in/sub/b.png", PIXELS), write("outside.png", PIXELS)
    write("elsewhere/c.png", PIXELS)
    for link, target in {"sub/up": "..", "sub/top": "../..", "far": "../elsewhere"}.items():
        Path("in", link).symlink_to(target)
    assert nk.get_images(source).names == ["a.png", "far/c.png", "sub/b.png"]


def test_zip_members_are_named_as_files_would_be():
    data = write("a.png", PIXELS).read_bytes()
    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in "./0.png", "./sub/./1.png", "sub\\2.png", "./.hidden.png", "../3.png":
            archive.writestr(name, data)
    assert nk.get_images("a.zip").names == ["0.png", "../3.png", "sub/1.png", "sub/2.png"]
    with pytest.warns(UserWarning, match="leads out of the folder"):
        assert identity().restore("a.zip", "out").written == ["0.png", "sub/1.png", "sub/2.png"]


def test_empty_compressed_and_complex_files_are_named():
    write("a.png", PIXELS), put("b.npy", b""), put("c.lsm", b""), put("d.tif.gz", b"\x1f\x8b")
    write("e.npy", PIXELS * 1j), write("table.npy", np.arange(9)), put("notes.txt.gz", b"\x1f\x8b")
    with pytest.warns(UserWarning, match="Left out 4 images"):
        assert list(nk.get_images(".").skipped) == ["b.npy", "c.lsm", "d.tif.gz", "e.npy"]


def test_a_pattern_may_be_in_a_folder_with_brackets_in_its_name():
    write("day [1]/a.png", PIXELS)
    assert nk.get_images("day [1]/*.png").names == ["a.png"]


@pytest.mark.parametrize("dtype", ["u1", "u2"])
def test_the_fourth_channel_of_a_mask_is_its_opacity_without_a_warning(dtype):
    write("a.tif", np.dstack([PIXELS, PIXELS, PIXELS, np.full_like(PIXELS, 255)]).astype(dtype))
    np.testing.assert_array_equal(nk.get_images("a.tif", "labels")[0][..., 0], PIXELS)
    write("b.tif", np.eye(4, dtype=dtype)[PIXELS % 4])
    with pytest.raises(ValueError, match="a channel for each of its four classes"):
        nk.get_images("b.tif", "labels")[0]


def test_a_list_of_positions_gives_a_smaller_set():
    images = nk.get_images([PIXELS, PIXELS // 2, PIXELS // 3])
    assert images[[2, -3]].names == ["image 2", "image 0"]


@pytest.mark.parametrize("as_set", [False, True])
def test_a_side_in_a_subfolder_of_the_other_is_not_part_of_it(as_set):
    for i in range(2):
        write(f"in/{i}.png", PIXELS), write(f"in/masks/{i}.png", PIXELS // 200)
    outer, names = nk.get_images("in", "auto") if as_set else "in", ["0.png", "1.png"]
    for pairs in nk.get_pairs(outer, "in/masks", "auto"), labelled_pairs(outer, "in/masks", None):
        assert pairs.names == pairs.targets.names == names
        np.testing.assert_allclose(pairs[1][..., 0], PIXELS / 255, 1e-6)
    assert nk.get_pairs("in/masks", outer, "auto").targets.names == names


def test_one_folder_is_not_both_sides():
    for i in range(2):
        write(f"in/{i}_low.png", PIXELS // 2), write(f"in/{i}_high.png", PIXELS)
    for make in nk.get_pairs, lambda *sides: labelled_pairs(*sides, None):
        with pytest.raises(ValueError, match=r"same files.*'in/\*_low\.tif'"):
            make("in", Path("in/../in").absolute())
    pairs = nk.get_pairs("in", "in/*_high.png")
    assert (pairs.names[1], pairs.targets.names[1]) == ("1_low.png", "1_high.png")
    assert len(nk.get_pairs("in", "in", "L", target_mode="RGB")) == 4


def test_results_are_inputs_only_when_their_own_folder_is_given():
    write("in/a.png", PIXELS), write("in/sub/é.png", PIXELS)
    identity().restore("in", "in/clean")
    write("in/clean/mine.png", PIXELS)
    for source in "in", "in/**/*.png":
        images = nk.get_images(source, strict=True)
        assert images.names == ["a.png", "clean/mine.png", "sub/é.png"]
        assert list(images.skipped) == ["clean/a.png", "clean/sub/é.png"]
    for source in "in/clean", "in/clean/**/*.png", "i?/clean/**/*.png":
        assert len(nk.get_images(source)) == 3


@pytest.mark.parametrize("out", ["all", "all/re\u0301sultats"])
def test_results_are_not_found_beside_their_inputs_in_a_folder_or_its_zip(out):
    write("all/raw/a.png", PIXELS)
    identity().restore("all/raw", out)
    for source in "all", shutil.make_archive("all", "zip", "all"):
        assert nk.get_images(source).names == ["raw/a.png"]


# MRC beside other formats

BLOB = np.zeros((40, 48), np.uint8)
BLOB[3:14, 5:30] = 1
SAVED = {
    "fiji": ("a.tif", {"imagej": True}),
    "array": ("a.tif", {}),
    "npy": ("a.npy", {}),
    "png": ("a.png", {}),
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("step", [1, -1])
def test_a_mask_that_plainly_fits_an_mrc_one_way_up_is_paired_that_way(how, step):
    mrcfile.write("a.mrc", np.float32(counts(40, 48, high=200) + 300 * BLOB.astype(int)))
    mask = write(SAVED[how][0], BLOB[::step].copy(), **SAVED[how][1])
    pairs = nk.get_pairs("a.mrc", mask, "auto", target_mode="labels")
    np.testing.assert_array_equal(pairs[0][..., 0], mrcfile.read("a.mrc"))
    np.testing.assert_array_equal(pairs.targets[0][..., 0], BLOB)
    np.testing.assert_array_equal(pairs.with_targets(pairs.targets).targets[0][..., 0], BLOB)


@pytest.mark.parametrize("how", SAVED)
def test_otherwise_the_program_that_saved_the_mask_decides_and_a_checkpoint_keeps_that(how):
    mrcfile.write("a.mrc", np.float32(counts(40, 48)))
    drawn = BLOB[::-1].copy() if how in ("fiji", "png") else BLOB
    sides = "a.mrc", write(SAVED[how][0], drawn, **SAVED[how][1])
    if how == "png":
        with pytest.warns(UserWarning, match=r"a\.png is paired as Fiji and IMOD show MRC"):
            pairs = labelled_pairs(*sides, None)
    else:
        pairs = labelled_pairs(*sides, None)
    nk.Run(identity(), nk.Crops(pairs, 8, 2, normalize=True), nk.Adam()).save("run.nbkit")
    loaded = view_of(nk.Run.load("run.nbkit")).recipe.data.images
    np.testing.assert_array_equal(loaded.targets[0][..., 0], BLOB)
