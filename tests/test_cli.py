import numpy as np
import pytest
from PIL import Image

from nbkit.cli import lab, main
from tests.support import small


def test_lab_copies_the_notebooks_but_never_over_a_users(tmp_path):
    (tmp_path / lab.FIRST).write_text("mine")
    assert main(["lab", str(tmp_path), "--copy-only"]) == 0
    assert (tmp_path / lab.FIRST).read_text() == "mine"
    assert len(list(tmp_path.glob("*.ipynb"))) == len(lab.packaged_notebooks()) >= 3


@pytest.mark.parametrize(("count", "label"), [(1, "Training image"), (4, "Held out")])
def test_train_writes_a_picture(tmp_path, capsys, count, label):
    for i, pixels in enumerate([*small.pictures(count, 40, 40), *small.pictures(1, 5, 5)]):
        Image.fromarray(pixels).save(tmp_path / f"{i}.jpg")
    out = tmp_path / "out.png"
    assert main(["train", str(tmp_path), "--steps=150", "--size=16", f"--out={out}"]) == 0
    printed = capsys.readouterr()
    assert float(printed.out.split(f"{label}: PSNR ")[1].split()[0]) > 15
    assert f"{count}.jpg (at 5×5" in printed.err
    assert np.asarray(Image.open(out)).std() > 20


def test_an_error_is_one_line_and_a_failing_status(tmp_path, capsys):
    assert main(["train", str(tmp_path)]) == 1
    assert capsys.readouterr().err.startswith("nbkit: No images in")
