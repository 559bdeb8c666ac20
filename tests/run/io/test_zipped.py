"""The web page's download as a saved model."""

import shutil
import tempfile
import zipfile
from pathlib import Path

import pytest

import nbkit as nk
from nbkit.cli import main
from nbkit.run.io import zipped
from tests.support import small
from tests.support.files import write


@pytest.fixture
def model(in_tmp_path, monkeypatch):
    """Yields a checkpoint's bytes. Nothing that was unpacked may be left."""
    (temporary := Path("temporary").absolute()).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    with small.run() as run:
        run.fit(steps=2, progress=False)
        run.save("a.nbkit")
    yield Path("a.nbkit").read_bytes()
    assert not list(temporary.iterdir())


def packed(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile("a.zip", "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return "a.zip"


@pytest.mark.parametrize("folder", ["", "results 2/", "results\\"])
def test_a_zip_is_a_model_as_downloaded_packed_again_or_unpacked(model, folder):
    clutter = {f"__MACOSX/{folder}._run.nbkit": b"x", ".DS_Store": b"x"}
    sources = [packed({f"{folder}run.nbkit": model, f"{folder}report.html": b""} | clutter)]
    if "\\" not in folder:
        shutil.unpack_archive("a.zip", "unpacked")
        sources.append("unpacked")
    write("images/a.png", small.pictures(1)[0])
    for source in sources:
        small.assert_same_weights(nk.load_model(source), nk.load_model("a.nbkit"))
        with nk.Run.load(source, small.crops()) as run:
            assert run.steps_done == 2
        assert main(["restore", source, "images", "out"]) == 0


def test_a_checkpoint_that_is_only_named_like_a_zip_opens(model):
    small.assert_same_weights(
        nk.load_model(shutil.copy("a.nbkit", "b.zip")), nk.load_model("a.nbkit")
    )


def test_what_is_wrong_with_a_zip_is_said_of_that_zip(model, monkeypatch):
    monkeypatch.setattr(zipped, "ANY_BYTES", 10**5)
    for members, message in [
        ({}, r"a\.zip .* holds no run\.nbkit"),
        ({"rdf.yaml": b""}, r"a\.zip .* holds no run\.nbkit"),
        ({"a/run.nbkit": model, "b/run.nbkit": model}, r"a\.zip holds 2 models"),
        ({"run.nbkit": model[:-9]}, r"The run\.nbkit in \S+a\.zip is truncated"),
        ({"run.nbkit": bytes(2 * 10**6)}, r"a\.zip would unpack to 2 MB"),
    ]:
        with pytest.raises(ValueError, match=message):
            nk.load_model(packed(members))
    with pytest.raises(ValueError, match="packed in an unusual way"):
        nk.load_model(packed({"run.nbkit": model}, zipfile.ZIP_BZIP2))
    whole = Path(packed({"run.nbkit": model})).read_bytes()
    for content in whole[:-30], whole[:200] + bytes(50) + whole[250:]:
        Path("a.zip").write_bytes(content)
        with pytest.raises(ValueError, match="not a whole zip file"):
            nk.load_model("a.zip")


def test_a_members_name_does_not_choose_where_it_is_unpacked(model):
    nk.load_model(packed({"../../run.nbkit": model, "../../b.txt": b"x"}))
    assert sorted(path.name for path in Path().rglob("*")) == ["a.nbkit", "a.zip", "temporary"]
