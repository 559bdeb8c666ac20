"""All of the data is hashed, and only once."""

import hashlib
import os
from pathlib import Path

import numpy as np
import pytest

import nbkit as nk
from nbkit.batches import manifest
from nbkit.images import digests, origins
from tests.support.files import counts, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def everything_is_large(monkeypatch):
    for name, value in {"LARGE_BYTES": 1000, "WORTH_STORING": 0, "_SETTLED": -1}.items():
        monkeypatch.setattr(digests, name, value)


@pytest.fixture
def hashes(monkeypatch):
    """A list that grows with each hash that is begun."""
    begun, sha256 = [], hashlib.sha256
    monkeypatch.setattr(hashlib, "sha256", lambda start: begun.append(start) or sha256(start))
    return begun


def described(data):
    return manifest.unpacked(manifest.compressed(data))


def test_a_file_is_hashed_again_only_when_it_has_changed(hashes):
    Path("a").write_bytes(b"one" * 2**17)
    os.utime("a", ns=(1, 1))
    first = digests.of_files(["a", "missing"])
    digests._known.clear()  # As in a new process.
    assert digests.of_files(["a", "missing"]) == first
    assert (len(hashes), first[1]) == (1, None)
    Path("a").write_bytes(b"two" * 2**17)
    assert digests.of_files(["a"]) != first[:1]


def test_a_memory_map_is_remembered_until_its_file_is_replaced(hashes):
    mapped = np.load(write("x.npy", counts(8, 8)), mmap_mode="r")
    first = digests.of_array(mapped[2:])
    assert digests.of_array(mapped[2:]) == first != digests.of_array(mapped[:6])
    assert len(hashes) == 2
    write("y.npy", counts(8, 8, seed=1)).replace("x.npy")
    assert digests.of_array(mapped[2:]) == first
    assert digests.of_array(np.load("x.npy", mmap_mode="r")[2:]) != first


def test_one_changed_value_in_large_data_is_noticed_and_old_manifests_still_agree():
    x = counts(300, 300)
    kinds = [
        lambda: nk.Arrays(x[..., None, None], batch_size=2),
        lambda: nk.Crops(nk.get_images([x], "L"), 8, 2),
        lambda: nk.Crops(nk.get_images(write("a.tif", x), "L"), 8, 2),
    ]
    for make in kinds:
        before, old = described(make()), described(make())
        content = old["content"]  # Earlier releases stored the hash of the samples alone.
        holder, key = (content, "x") if "x" in content else (content["images"]["entries"][0], 1)
        holder[key], _ = holder[key].split(":")
        assert manifest.differences(old, before, "data") == []
        x[77, 5] += 1
        assert "changed" in manifest.differences(before, described(make()), "data")[0]


@pytest.mark.parametrize("side", [100, 300])
def test_copies_have_all_their_bytes_in_common(side):
    x = counts(side, side)
    files = [origins.File(write(name, x)) for name in ("a.tif", "b.tif")]
    x[77, 5] += 1
    assert digests.copies([origins.File(write("c.tif", x)), *files]) == [files]
