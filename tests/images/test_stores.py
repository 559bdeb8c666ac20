"""A store is data as a file is: hashed, checkpointed and sent to workers."""

import os
import shutil
import time
import zipfile
from pathlib import Path

import numpy as np
import pytest
import zarr

import nbkit as nk
from nbkit.cluster.protocol import blobs, serialize, store
from nbkit.images import digests
from nbkit.images.stores import Folder
from tests.support import stores
from tests.support.files import counts, untrained, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")
STACK = counts(2, 40, 36)


def origins_of(source):
    return list(dict.fromkeys(entry.origin for entry in nk.get_images(source, "auto").entries))


def digest(source):
    return digests.of_origins(origins_of(source))


def test_an_image_is_the_same_wherever_it_is_until_one_of_its_chunks_changes():
    first = digest(stores.image("a.zarr", STACK, "zyx", "0.4"))
    shutil.copytree("a.zarr", "b.zarr"), stores.zipped("a.zarr", "a.zarr.zip")
    stores.labels("b.zarr", "cells", STACK % 2, "zyx", "0.4")
    Path("b.zarr/0/.DS_Store").write_bytes(b"1")
    assert digest("b.zarr") == digest("a.zarr.zip") == first != digest("b.zarr/labels/cells")
    assert len(digests.copies(origins_of(["a.zarr", "b.zarr", "b.zarr/labels/cells"]))[0]) == 2
    seen = [first]
    for change in (
        lambda: Path("a.zarr/0/1.2.2").write_bytes(Path("a.zarr/0/1.2.1").read_bytes()),
        lambda: Path("a.zarr/0/0.1.1").unlink(),
        lambda: Path("a.zarr/0/0.1.0").rename("a.zarr/0/0.1.1"),
        lambda: stores.edit("a.zarr/.zattrs", lambda own: own["multiscales"][0]["axes"].reverse()),
    ):
        change()
        assert digest("a.zarr") not in seen
        seen.append(digest("a.zarr"))


def test_only_chunks_near_a_changed_one_are_read_again_even_after_a_move(monkeypatch):
    for name, value in {"WORTH_STORING": 0, "_SETTLED": -1, "_BATCH_BYTES": 3 * 2**16}.items():
        monkeypatch.setattr(digests, name, value)
    first = digest(stores.image("a.zarr", STACK, "zyx"))
    Path("a.zarr").rename("b.zarr")
    digests._known.clear()  # As in a new process.
    found, keys, open_file = origins_of("b.zarr"), [], Folder.open_file
    monkeypatch.setattr(Folder, "open_file", lambda *both: keys.append(both[1]) or open_file(*both))
    assert (digests.of_origins(found), keys) == (first, [])
    Path("b.zarr/0/c/1/0/1").write_bytes(b"other")
    assert digests.of_origins(found) != first
    assert keys == [f"0/c/1/0/{x}" for x in range(3)]


def test_a_change_after_indexing_is_seen_in_its_own_field_alone():
    stores.plate("p.zarr", {"A/1/0": STACK, "A/2/0": STACK}, "zyx")
    found = origins_of("p.zarr")
    assert [origin.has_changed() for origin in found] == [False, False]
    os.utime("p.zarr/A/2/0/0/c/1/1/1", (time.time(), time.time()))
    assert [origin.has_changed() for origin in found] == [False, True]


@pytest.mark.parametrize("source", ["in/p.zarr/A", "p.ozx", "all.zip"])
def test_a_saved_run_finds_its_store_again(source):
    stores.plate("in/p.zarr", {"A/1/0": STACK, "A/2/0": STACK[::-1]}, "zyx", levels=1)
    stores.zipped("in/p.zarr", "p.ozx"), stores.zipped("in", "all.zip")
    run = untrained(nk.get_images(source, "auto"), noise=0.1, normalize=True)
    run.step(1)
    run.save("run.nbkit")
    loaded = nk.Run.load("run.nbkit")
    for each in run, loaded:
        each.step(2)
    np.testing.assert_array_equal(loaded.history["loss"], run.history["loss"])


@pytest.mark.parametrize("source", ["p.zarr/A/2", "p.ozx/A/2"])
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_worker_gets_only_the_chunks_that_it_needs(source, is_shared, monkeypatch):
    stores.plate("p.zarr", {"A/1/0": STACK + 1, "A/2/0": STACK}, "zyx", names=["DAPI"])
    stores.zipped("p.zarr", "p.ozx")
    for module in blobs, store:
        monkeypatch.setattr(module, "CHUNK", 333)
    images, worker = nk.get_images(source, "auto"), store.BlobStore(".")
    if not is_shared:
        monkeypatch.setattr(worker, "look_for", lambda wanted: wanted)
    store.transfer(payload := serialize.pack(images), worker)
    received = serialize.unpack(payload.pickled, store=worker)
    np.testing.assert_array_equal(received.stored_pixels(1)[..., 0], STACK[1])
    assert received.voxel_size(0) == images.voxel_size(0)
    theirs, ours = received.entries[0].origin, images.entries[0].origin
    assert theirs.location() == ours.location()
    assert digests.of_origin(theirs) == digests.of_origin(ours)
    sent = [path.parts[2:6] for path in Path().glob("nbkit-*/**/c")]
    assert sent == ([] if is_shared else [("A", "2", "0", "0")])


def test_a_zip_s_member_with_an_absolute_name_is_passed_over():
    zarr.create_array("a.zarr", name="raw", data=STACK[0])
    stores.zipped("a.zarr", "a.ozx")
    with zipfile.ZipFile("a.ozx", "a") as archive:
        for key, data in stores.contents("a.zarr/raw").items():
            archive.writestr(f"/elsewhere/{key}", data)
    assert nk.get_images("a.ozx/**", "auto").names == ["a.ozx/raw"]


@pytest.mark.parametrize("source", ["home/photos", "home/photos/*.tif", "home/photos/a.tif"])
def test_a_stray_group_above_a_folder_does_not_hide_it(source):
    zarr.create_group("home")
    write("home/photos/a.tif", STACK[0])
    assert nk.get_images(source, "auto").names == ["a.tif"]
