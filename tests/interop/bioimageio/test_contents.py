"""What a package says about its model and its makers, and what it keeps to itself."""

import io
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import markdown
import numpy as np
import pytest
import tifffile
from PIL import Image

import nbkit as nk
from nbkit.cli import main
from nbkit.nn.held_out_scores import scores_of
from tests.support import packages, small

slow = pytest.mark.slow


def new_run(**options):
    pictures = small.pictures(4, 24, 24)
    options = {"validation": nk.get_images(pictures[3:]), "validate_every": 5} | options
    data = nk.Crops(nk.get_images(pictures[:3]), 8, 2, noise=0.1)
    return nk.Run(nk.Sequential(nk.Conv(3, 3), nk.LeakyReLU()), data, nk.Adam(0.01), **options)


def model():
    return nk.Conv(3, 3).build((8, 8, 3))


def labelled(names):
    for name in names:
        Path("classes", name).mkdir(parents=True)
        for number, pixels in enumerate(small.pictures(2, 8, 8, seed=len(name))):
            Image.fromarray(pixels).save(Path("classes", name, f"{number}.png"))
    return nk.LabelledImages(nk.get_images("classes"), 8, 2, classes=names)


def psnr_at(run, step):
    return run.history["validation/psnr"][step // 5]


def stated(model):
    scores = scores_of(model)
    return scores and (scores.step, scores.values["psnr"])


def test_a_package_has_the_scores_of_its_weights():
    (run := new_run()).fit(steps=10, progress=False)
    run.model.to_bioimageio("model.zip")
    found = packages.rdf("model.zip")["config"]["nbkit"]["validation"]
    assert (found["step"], found["scores"]["psnr"]) == (10, psnr_at(run, 10))
    assert f"| psnr | {psnr_at(run, 10):.4g} |" in packages.readme("model.zip")

    run.save("run.nbkit")
    nk.load_model("run.nbkit").to_bioimageio("loaded/model.zip")
    assert Path("loaded/model.zip").read_bytes() == Path("model.zip").read_bytes()

    (changed := run.model).parameters()["0.bias"].value[0] += 1e-3
    changed.to_bioimageio("model.zip")
    assert "validation" not in packages.rdf("model.zip")["config"]["nbkit"]
    assert "no scores on held-out data" in packages.readme("model.zip")


def test_scores_are_never_those_of_other_weights():
    (run := new_run()).fit(steps=10, progress=False)
    at_ten = run.model
    run.set(learning_rate=3.0)
    run.fit(steps=5, progress=False)
    run.save("run.nbkit")
    assert stated(at_ten) == stated(run.best.model) == (10, psnr_at(run, 10))
    assert stated(nk.load_model("run.nbkit", best=True)) == stated(at_ten)
    assert stated(run.model) == stated(nk.load_model("run.nbkit")) == (15, psnr_at(run, 15))

    run.rewind(7)
    run.save("run.nbkit")
    assert stated(run.model) is stated(nk.load_model("run.nbkit")) is None
    run.rewind(5)
    assert stated(run.model) == (5, psnr_at(run, 5))

    further = nk.Run(at_ten, nk.Crops(nk.get_images(small.pictures()), 8, 2), nk.Adam())
    further.step()
    assert stated(further.model) is None
    at_ten.load_state_dict(run.model.state_dict())
    assert stated(at_ten) is None


def test_a_changed_setting_ends_the_scores():
    class Scaled(nk.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.gain = nk.Conv(3, 1), 1.0

        def forward(self, x):
            return self.gain * self.conv(x)

    pictures = small.pictures()
    data = nk.Crops(nk.get_images(pictures[:3]), 8, 2)
    run = nk.Run(Scaled(), data, nk.Adam(), validation=nk.get_images(pictures[3:]))
    run.fit(steps=2, progress=False)
    scaled = run.model
    assert stated(scaled)
    scaled.gain = 2.0
    assert stated(scaled) is None


def test_with_ema_only_the_average_has_the_scores():
    (run := new_run(ema=0.9)).fit(steps=5, progress=False)
    run.to_bioimageio("model.zip")
    found = packages.rdf("model.zip")["config"]["nbkit"]["validation"]["scores"]
    assert stated(run.ema_model) == (5, found["psnr"]) == (5, psnr_at(run, 5))
    assert stated(run.model) is None


def test_scores_on_the_training_images_are_left_out_and_a_subset_is_named():
    images = nk.get_images(small.pictures())
    run = nk.Run(nk.Conv(3, 3), nk.Crops(images, 8, 2), nk.Adam(), validation=images)
    run.fit(steps=1, progress=False)
    run.save("run.nbkit")
    assert stated(run.model) is stated(run.best.model) is stated(nk.load_model("run.nbkit")) is None

    run = new_run(validation=nk.get_images(small.pictures(4, seed=1)), validation_samples=2)
    run.fit(steps=1, progress=False)
    run.model.to_bioimageio("model.zip")
    assert "Only a random subset was scored, 50%" in packages.readme("model.zip")


def test_by_default_nobody_is_named_nothing_is_granted_and_no_data_goes_in(tmp_path, rng):
    (folder := tmp_path / "patient-0815").mkdir()
    for number, pixels in enumerate(rng.integers(0, 256, (3, 24, 24), np.uint8)):
        tifffile.imwrite(folder / f"biopsy{number}.tif", pixels)
    images = nk.get_images(folder, "auto")
    run = nk.Run(nk.Conv(1, 3), nk.Crops(images[:2], 8, 2), nk.Adam(), validation=images[2:])
    run.fit(steps=1, progress=False)
    run.model.to_bioimageio("é.zip")
    fields = packages.rdf("é.zip")
    assert fields["name"] == "model"
    assert not {"authors", "license", "maintainers", "cite"} & fields.keys()
    assert "No licence is granted" in packages.readme("é.zip")
    with zipfile.ZipFile("é.zip") as archive:
        everything = b"".join(map(archive.read, archive.namelist()))
    assert not any(word.encode() in everything for word in ("patient", "biopsy", tmp_path.name))
    shown = np.load(io.BytesIO(packages.read("é.zip", "test_input.npy"))).ravel()
    assert all(abs(np.corrcoef(shown, image.ravel())[0, 1]) < 0.2 for image in images)
    cover = packages.read("é.zip", "cover.jpg")
    assert Image.open(io.BytesIO(cover)).size == (768, 384)
    assert len(cover) < 500_000


def test_an_example_goes_in_as_its_own_counts():
    (run := new_run()).fit(steps=1, progress=False)
    Image.fromarray(pixels := small.pictures(1, 40, 17)[0]).save("example.png")
    run.to_bioimageio("model.zip", example="example.png")
    sample = tifffile.imread(io.BytesIO(packages.read("model.zip", "sample_input.tif")))
    np.testing.assert_array_equal(sample.transpose(1, 2, 0), pixels[8:32], strict=True)
    assert "simulated" not in packages.readme("model.zip")


def test_users_text_stays_text():
    names = ["no", "1e3", "<img src=x onerror=a> | **b** [c](d) `e`", "größer: {f} #g"]
    data = labelled(names)
    classifier = nk.Sequential(nk.GlobalAvgPool(), nk.Dense(4))
    run = nk.Run(classifier, data, nk.Adam(), loss="cross_entropy")
    authors = ["A\n# b\nlicense: MIT <script>", {"name": "yes", "github_user": "no"}]
    run.to_bioimageio("model.zip", authors=authors, license="CC0-1.0", name="_a_ (b)")
    for version in "", "%YAML 1.1\n---\n":
        text = version + packages.read("model.zip", "rdf.yaml").decode()
        fields = packages.ruyaml.YAML(typ="safe", pure=True).load(text)
        assert fields["outputs"][0]["axes"][1]["channel_names"] == names
        assert fields["authors"] == [{"name": authors[0]}, authors[1]]
        assert (fields["license"], fields["name"]) == ("CC0-1.0", "_a_ (b)")
    page = markdown.markdown(packages.readme("model.zip"), extensions=["tables"])
    assert not any(tag in page for tag in ("<img", "<script", "<a ", "<code", "<em", "<strong>b"))
    assert page.count("<h1") == 1
    assert "**b** [c](d) `e`, größer: {f} #g</td>" in page


def test_a_single_output_is_named_after_the_second_class():
    data = labelled(["healthy", "sick"])
    run = nk.Run(nk.Sequential(nk.GlobalAvgPool(), nk.Dense(1)), data, nk.Adam(), loss="bce")
    run.to_bioimageio("model.zip")
    assert packages.rdf("model.zip")["outputs"][0]["axes"][1]["channel_names"] == ["sick"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"license": "free"}, "license must be an SPDX identifier, .* but got 'free'"),
        ({"name": "net"}, "name must be 5 to 128"),
        ({"name": "größer"}, "name must be"),
        ({"authors": ["a/b"]}, "authors has 'a/b'.*no slash"),
        ({"authors": " "}, "may not be empty"),
        ({"authors": {"name": "a", "orcid": "1"}}, "authors has .*orcid"),
        ({"authors": [{"name": "a", "phone": "1"}]}, "authors has .*phone"),
        ({"example": np.zeros((9, 9, 3), np.uint8)}, "example is blank"),
        ({"example": np.ones((9, 9, 2))}, "example has 2 channels, but the model takes 3"),
        ({"example": "missing.png"}, "missing.png"),
        ({"path": "model.onnx"}, r"\.zip"),
    ],
)
def test_a_wrong_argument_is_named_and_the_earlier_file_stays(arguments, message):
    Path("model.zip").write_bytes(b"earlier")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        model().to_bioimageio(**{"path": "model.zip"} | arguments)
    assert {path.name: path.read_bytes() for path in Path().iterdir()} == {"model.zip": b"earlier"}


def test_a_model_that_no_package_can_hold_is_refused(rng):
    with pytest.raises(ValueError, match="takes images or volumes"):
        nk.Dense(2).build((4,)).to_bioimageio("model.zip")
    with pytest.raises(RuntimeError, match="no weights yet"):
        nk.Conv(3, 3).to_bioimageio("model.zip")
    for value, message in (np.nan, "not finite"), (0, "would not take .* too small"):
        (broken := model()).load_state_dict({k: v * value for k, v in model().state_dict().items()})
        with pytest.raises(ValueError, match=message):
            broken.to_bioimageio("model.zip")
    data = nk.Crops(nk.get_images([1e9 + rng.random((16, 16))], "auto"), 8, 2, normalize=True)
    with pytest.raises(ValueError, match="too close together"):
        nk.Run(nk.Conv(1, 3), data, nk.Adam()).to_bioimageio("model.zip")
    assert not list(Path().iterdir())


def test_the_command_writes_a_package_and_names_its_flags(capsys, monkeypatch):
    (run := new_run()).fit(steps=5, progress=False)
    run.save("run.nbkit")
    assert main(["export", "run.nbkit", "model.zip"]) == 0
    assert capsys.readouterr() == (
        "Wrote model.zip, with the held-out scores of step 5 and none of your images.\n"
        "To publish it, also give --authors and --license.\n",
        "",
    )
    flags = ["--authors", "A B", "C", "--license", "MIT", "--name", "Denoiser 2"]
    assert main(["export", "run.nbkit", "model.zip", *flags]) == 0
    fields = packages.rdf("model.zip")
    assert fields["authors"] == [{"name": "A B"}, {"name": "C"}]
    assert (fields["license"], fields["name"]) == ("MIT", "Denoiser 2")
    for wrong, message in [
        ("model.zip --license free", "--license must be"),
        ("model.zip --name x", "--name must be"),
        ("model.zip --authors a/b", "--authors has"),
        ("model.zip --example run.nbkit", "--example does not suit"),
        ("model.onnx --license MIT", "--license is for a package"),
    ]:
        assert main(["export", "run.nbkit", *wrong.split()]) == 1
        assert capsys.readouterr().err.startswith(f"nbkit: {message}")

    monkeypatch.setitem(sys.modules, "bioimageio", None)
    assert main(["export", "run.nbkit", "model.zip"]) == 1
    assert "pip install '.[bioimageio]'" in capsys.readouterr().err


@slow
def test_a_fresh_process_exports_in_silence_and_leaves_only_the_package(tmp_path):
    folders = {name: tmp_path / name for name in ("HOME", "TMPDIR")}
    for folder in *folders.values(), tmp_path / "work":
        folder.mkdir()
    program = """
import sys, nbkit as nk
from tests.support.packages import offline
assert "bioimageio" not in sys.modules
with offline():
    author = {"name": "a", "github_user": "a"}
    nk.Conv(3, 3).build((8, 8, 3)).to_bioimageio("model.zip", authors=author, license="MIT")
"""
    plain = {key: value for key, value in os.environ.items() if not key.startswith("XDG_")}
    environment = plain | folders | {"PYTHONPATH": Path(nk.__file__).parents[1]}
    done = subprocess.run(
        [sys.executable, "-c", program], cwd="work", env=environment, capture_output=True
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert {path.name for path in tmp_path.rglob("*")} == {*folders, "work", "model.zip"}
