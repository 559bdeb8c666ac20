"""The page takes images over the limit, and files with named parts."""

import io
from pathlib import Path

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from nbkit.app import folders, pictures, results
from nbkit.images import mosaic, origins
from tests.support.cells import cells, photon_counts
from tests.support.workspace import PYTHON, settled, trained


@pytest.mark.slow
def test_a_plane_over_the_limit_is_never_read_whole(opened, monkeypatch):
    monkeypatch.setattr(mosaic, "LARGE_PLANE", 10_000)
    monkeypatch.setattr(origins, "MOST_PIXELS", 10_000)
    monkeypatch.setattr(pictures, "MIDDLE_SIDE", 64)
    image = 50 * photon_counts(cells(1, 160)[0], 20)[0].squeeze()
    Path("images").mkdir()
    tifffile.imwrite("images/a.tif", image, tile=(32, 32))
    workspace = opened()
    shown = settled(workspace)["images"]
    assert shown["notes"] == ["The picture of a large image shows only its middle 64 × 64 pixels."]
    thumbnail = np.array(Image.open(io.BytesIO(workspace._folder.result.thumbnails[0])))
    assert np.corrcoef(thumbnail[..., 0].ravel(), image[48:112, 48:112].ravel())[0, 1] > 0.95
    assert not trained(workspace)["run"]["problem"]
    workspace.apply("images")
    (made,) = settled(workspace)["results"]
    assert made["pictures"] == ["Before, the middle only", "After, the middle only"]


@pytest.mark.slow
def test_a_dataset_is_chosen_by_its_path(opened):
    with h5py.File("a.h5", "w") as file:
        file["raw"] = 50 * photon_counts(cells(1, 32)[0], 20)[0].squeeze()
        file["label"] = np.zeros((32, 32), np.uint8)
    assert [name for name, _ in folders.listing(".", "")["files"]] == ["a.h5"]
    workspace = opened("a.h5")
    ((_, reason),) = settled(workspace)["images"]["left_out"]
    assert "a.h5/raw" in reason
    assert not PYTHON.search(reason)
    workspace.choose_folder("a.h5/raw", "")
    settled(workspace)
    trained(workspace)
    workspace.apply("a.h5/raw")
    (made,) = settled(workspace)["results"]
    assert (made["text"], made["pictures"]) == ("1 file written.", ["Before", "After"])


def test_a_download_has_all_of_a_zarr_and_no_unfinished_work():
    kept = ["a.zarr/.zattrs", "a.zarr/0/.zarray", "a.zarr/0/0.0", "b.tif"]
    for name in *kept, ".nbkit-1.blocks/0.npy", ".nbkit-2.pending/new/.zarray", ".DS_Store":
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        Path("out", name).touch()
    assert sorted(results.files_in(Path("out"))) == [Path("out", name) for name in kept]
