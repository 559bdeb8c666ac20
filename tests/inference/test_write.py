"""A result knows the model and the input that made it."""

import errno
import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import tifffile

import nbkit as nk
from nbkit.cli import main
from nbkit.images import writing
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.origins import File
from nbkit.images.sets import result_records
from nbkit.inference import restore
from nbkit.nn.encoding import Encoding
from tests.support.files import counts, enlarging, identity, untrained, write

pytestmark = pytest.mark.usefixtures("in_tmp_path")
VALUES = counts(20, 24)
STORED = Path(__file__).parents[1] / "files/results-1"


def failure(model, source, out="out"):
    with pytest.warns(UserWarning, match="Could not restore"):
        report = model.restore(source, out)
    assert report.written == report.skipped == []
    (reason,) = report.failed.values()
    return reason


def test_a_result_is_skipped_only_for_the_same_model_and_input():
    write("in/a.tif", VALUES)
    assert identity().restore("in", "out").written == ["a.tif"]
    assert identity().restore("in", "out", device="reference").skipped == ["a.tif"]
    for model, shape in (enlarging(factor=2), (40, 48)), (enlarging(factor=3), (60, 72)):
        assert model.restore("in", "out").written == ["a.tif"]
        assert tifffile.imread("out/a.tif").shape == shape
    assert identity().restore("in", "out").written == ["a.tif"]
    write("in/a.tif", VALUES + 1)
    assert identity().restore("in", "out").written == ["a.tif"]
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), VALUES + 1)


def test_the_same_weights_with_other_code_or_units_are_another_model():
    class Gain(nk.Module):
        def forward(self, x):
            return gain * x

    write("in/a.tif", VALUES)
    for gain in 1, 2:
        assert Gain().build((8, 8, 1)).restore("in", "out").written
        np.testing.assert_array_equal(tifffile.imread("out/a.tif"), gain * VALUES)
    for high in 4000, 5000:
        assert untrained(nk.get_images("in", "L"), normalize=(0, high)).restore("in", "out").written


def test_results_are_still_done_after_saving_the_model_and_copying_the_folders():
    write("in/a.tif", VALUES)
    run = untrained(nk.get_images("in", "L"), normalize=True)
    run.restore("in", "out"), run.save("run.nbkit")
    for old, new in ("in", "in 2"), ("out", "out 2"):
        shutil.copytree(old, new, copy_function=shutil.copy)
    assert nk.load_model("run.nbkit").restore("in 2", "out 2").skipped == ["a.tif"]


def test_records_of_version_1_are_read():
    shutil.copytree(STORED, "old")
    assert nk.get_images("old").names == ["in/a.npy"]
    assert identity(gain=2).restore("old/in", "old/out").written == ["a.npy"]


def test_a_field_of_the_encoding_makes_results_stale_only_where_it_is_used():
    shutil.copytree(STORED, "old")
    records, model = Path("old/out", result_records.NAME), identity()
    before_volumes = "310d88df0eb06606"
    records.write_text(records.read_text().replace("63b4b30ef9452be0", before_volumes))
    assert model.restore("old/in", "old/out").skipped == ["a.npy"]
    used = replace(model.image_encoding, volume_axis="T", voxel_size=VoxelSize(None, 2, 2, "µm"))
    assert Encoding.from_json(json.loads(json.dumps(used.to_json()))) == used
    vars(model)["image_encoding"] = used
    assert model.restore("old/in", "old/out").written == ["a.npy"]


def test_a_file_that_restore_did_not_write_or_that_was_edited_is_kept():
    write("in/a.tif", VALUES), write("out/a.tif", VALUES // 2)
    assert "restore did not write" in failure(identity(), "in")
    identity().restore("in", "edited")
    write("edited/a.tif", VALUES // 2)
    assert "changed since" in failure(identity(gain=2), "in", "edited")
    for folder in "out", "edited":
        np.testing.assert_array_equal(tifffile.imread(f"{folder}/a.tif"), VALUES // 2)


def test_the_result_for_another_input_of_the_same_name_is_kept():
    write("monday/a.tif", VALUES), write("tuesday/a.tif", VALUES + 1)
    identity().restore("monday", "out")
    assert "the result for ../monday/a.tif" in failure(identity(), "tuesday")
    np.testing.assert_array_equal(tifffile.imread("out/a.tif"), VALUES)
    stack = nk.get_images(write("b.tif", counts(5, 20, 24)), "L")
    identity().restore(stack[:2], "out")
    assert "the result for other pages" in failure(identity(), stack[2:])
    assert identity().restore(stack, "out").written == ["b.tif"]


@pytest.mark.parametrize("after", [0, 1, 2, 3])
def test_of_two_restores_at_once_each_reports_only_what_is_its_own(after):
    write("in/a.tif", VALUES), write("in/b.tif", VALUES)
    calls, reports = iter(range(9)), {}

    def meanwhile(done, total):
        if next(calls) == after:
            reports[2] = identity(gain=2).restore("in", "out")

    with pytest.warns(UserWarning, match="another restore is writing"):
        reports[1] = restore.restore(identity(), "in", "out", "cpu", None, meanwhile)
    assert (reports[1].written, reports[2].written) == ([], ["a.tif", "b.tif"])
    for name in reports[2].written:
        np.testing.assert_array_equal(tifffile.imread(f"out/{name}"), 2 * VALUES)


def test_the_records_may_be_in_a_folder_above_the_results():
    write("in/a.tif", VALUES), write("in/b.tif", VALUES), write("home/out/a.tif", VALUES)
    arguments = identity(), "in", "home/out", "cpu", None, None, Path("home")
    with pytest.warns(UserWarning, match="a.tif that restore did not write"):
        assert restore.restore(*arguments).written == ["b.tif"]
    assert list(result_records.input_paths(File(Path("home", result_records.NAME)))) == [
        "out/b.tif"
    ]


def test_a_record_that_a_crash_has_cut_spoils_no_other():
    write("in/a.tif", VALUES)
    identity().restore("in", "out")
    with Path("out", result_records.NAME).open("ab") as file:
        file.write(b'{"version": 1, "name": "b.t')
    write("in/b.tif", VALUES)
    assert identity().restore("in", "out").written == ["b.tif"]
    assert identity().restore("in", "out").skipped == ["a.tif", "b.tif"]


def test_two_inputs_whose_results_would_share_a_name_get_one_each():
    picture = counts(20, 24, 3, high=256, dtype="u1")
    write("in/a.jpg", picture), write("in/a.jpg.png", picture[:16])
    pairs = nk.get_images([picture]).with_targets(nk.get_images([picture.argmax(2)], "labels"))
    run = untrained(pairs, identity(3), "cross_entropy")
    names = ["a.jpg (2).png", "a.jpg.png"]
    assert run.restore("in", "out").written == run.restore("in", "out").skipped == names
    assert [len(image) for image in nk.get_images("out")] == [20, 16]


def test_a_full_disk_is_called_one_and_the_earlier_result_stays(monkeypatch):
    def full(file, name, results):
        raise OSError(errno.ENOSPC, "No space left on device")

    write("in/a.tif", VALUES)
    identity().restore("in", "out")
    monkeypatch.setattr(writing, "write", full)
    assert failure(identity(gain=2), "in").startswith("the disk is full")
    assert identity().restore("in", "out").skipped == ["a.tif"]


def test_the_command_fails_for_every_file_that_has_no_result(capsys):
    write("in/a.tif", VALUES), write("in/b.tif", VALUES), write("out/b.tif", VALUES)
    Path("in/c.dcm").write_bytes(bytes(128) + b"DICM")
    untrained(nk.get_images("in/a.tif", "L"), normalize=True).save("run.nbkit")
    assert main(["restore", "run.nbkit", "in", "out"]) == 1
    printed = capsys.readouterr()
    assert "1 written to out, 2 failed" in printed.out
    assert "c.dcm: nbkit does not read DICOM" in printed.err
