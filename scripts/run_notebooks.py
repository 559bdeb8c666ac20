"""Runs the notebooks and saves them with a still picture in place of each live panel.

A saved widget shows nothing without its kernel, and its state makes the file huge.
"""

import base64
import io
import json
import sys
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from PIL import Image

WIDGET = "application/vnd.jupyter.widget-view+json"
MOST_WIDTH = 1000
STILLS = """
import base64, json
from ipywidgets.widgets.widget import _instances
for run in [value for value in globals().values() if isinstance(value, nk.Run)]:
    run.wait()
def still(view):
    if not hasattr(view, "figure"):
        return {"text/html": view.workers.value + view.sessions.value}, {}
    png, size = view.figure()._repr_png_()
    return {"image/png": base64.b64encode(png).decode()}, {"image/png": size}
print(json.dumps({key: still(_instances[key]) for key in %r}))
"""


def run(path: Path) -> None:
    notebook = nbformat.read(path, 4)
    client = NotebookClient(notebook, record_timing=False, store_widget_state=False)
    with client.setup_kernel():
        for index, cell in enumerate(notebook.cells):
            client.execute_cell(cell, index)
        outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
        live = {o.data[WIDGET]["model_id"]: o for o in outputs if WIDGET in o.get("data", {})}
        notebook.cells.append(nbformat.v4.new_code_cell(STILLS % list(live)))
        client.execute_cell(notebook.cells[-1], len(notebook.cells) - 1)
        printed = [o.text for o in notebook.cells.pop().outputs if o.get("name") == "stdout"]
    for key, (data, metadata) in json.loads("".join(printed)).items():
        live[key].data = data | {"text/plain": live[key].data["text/plain"]}
        live[key].metadata = metadata
    for output in outputs:
        if "image/png" in output.get("data", {}):
            shrink(output)
    for cell in notebook.cells:
        if cell.cell_type == "code":
            cell.outputs = merged(cell.outputs)
    nbformat.write(notebook, path)


def shrink(output: nbformat.NotebookNode) -> None:
    """Store an output's picture at the size that it is shown, as JPEG if that is smaller."""
    image = Image.open(io.BytesIO(base64.b64decode(output.data.pop("image/png"))))
    width = output.metadata.pop("image/png", {}).get("width", image.width)
    white = Image.new("RGBA", image.size, "white")
    image = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    image.thumbnail((min(width, MOST_WIDTH), image.height), Image.Resampling.LANCZOS)
    files = {}
    for kind in "png", "jpeg":
        image.save(file := io.BytesIO(), kind, optimize=True, quality=80)
        files[f"image/{kind}"] = file.getvalue()
    kind = min(files, key=lambda kind: len(files[kind]))
    output.data[kind] = base64.b64encode(files[kind]).decode()


def merged(outputs: list) -> list:
    """With printed text joined up, and only the last state of a progress bar."""
    result: list = []
    for output in outputs:
        if result and output.output_type == "stream" and output.name == result[-1].get("name"):
            result[-1].text += output.text
        else:
            result.append(output)
    for output in result:
        if output.output_type == "stream":
            output.text = "\n".join(line.split("\r")[-1] for line in output.text.split("\n"))
    return result


if __name__ == "__main__":
    for name in sys.argv[1:] or sorted(Path("notebooks").glob("*.ipynb")):
        run(Path(name))
        print("ran", name)
