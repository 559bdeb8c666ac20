"""nbval runs the notebooks. This checks how they are saved."""

import json

import pytest

from nbkit.cli.lab import packaged_notebooks


@pytest.mark.parametrize("path", packaged_notebooks(), ids=lambda path: path.name)
def test_saved_with_still_pictures_and_no_widget_state(path):
    text = path.read_text()
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any({"image/png", "image/jpeg"} & set(output.get("data", {})) for output in outputs)
    assert all(cell["execution_count"] for cell in cells)
    assert "vnd.jupyter.widget" not in text
    assert "site-packages" not in text
    assert len(text) < 200_000
