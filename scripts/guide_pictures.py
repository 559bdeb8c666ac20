"""Runs the manual's programs and draws their results: python -m scripts.guide_pictures [page ...]

The pictures that need a browser are taken by `scripts.screenshots`.
"""

import contextlib
import io
import sys
import tempfile
import zipfile
from collections import Counter
from pathlib import Path

import numpy as np
import tifffile
from matplotlib import colormaps
from matplotlib.figure import Figure
from PIL import Image
from skimage.color import label2rgb

import nbkit as nk
from nbkit import cli
from tests.support import manual

IMAGES = manual.DOCS / "images"
COLOURS = colormaps["tab20"].colors
WIDTH, DPI = 7.2, 125
"""In inches, and so 900 pixels."""


def side_by_side(titled: dict, window=np.s_[:, :], white: float = 1) -> Figure:
    """Draws images in a row. Grey ones share the range from 0 to `white`."""
    height, width = next(iter(titled.values()))[window].shape[:2]
    figure = Figure((WIDTH, WIDTH / len(titled) * height / width + 0.3), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(titled)), titled.items(), strict=True):
        axes.imshow((image[window] / white).clip(0, 1), cmap="gray", vmin=0, vmax=1)
        axes.set_title(title, fontsize=10)
        axes.set_axis_off()
    return figure


def tutorial(names):
    titled = {"noisy": names["noisy"], "clean": names["clean"], "photo": names["photo"]}
    yield "tutorial.jpg", side_by_side(titled, np.s_[60:280, 120:340])


def denoise(names):
    titled = {"Noisy": names["noisy"], "Result": names["clean"], "Original": names["photos"][0]}
    yield "denoise.jpg", side_by_side(titled, np.s_[30:230, 130:330])


def self_denoise(names):
    noisy = names["noisy"][3].astype(float)
    clean = 65535 * names["run"].predict(names["noisy"][3])
    titled = {"Noisy": noisy, "Result": clean, "Removed": noisy - clean + 15}
    yield "self-denoise.jpg", side_by_side(titled, np.s_[70:270, 150:350], white=30)


def segment(names):
    titled = {"New image": names["images"][3], "Found": names["labels"], "True": names["masks"][3]}
    yield "segment.jpg", side_by_side(titled, np.s_[:, :200])


def volumes(names):
    stacks = {"Stack, as XZ": tifffile.imread("stack.tif") / 8, "Found": names["labels"]}
    stacks["True"] = names["truth"]
    titled = {title: stack[:, 48].repeat(2, axis=0) for title, stack in stacks.items()}
    yield "volumes.jpg", side_by_side(titled)


def large_data(names):
    titled = {
        "Slide": names["counts"][400:] / 12,
        "Found": np.asarray(names["found"].images[0].data),
    }
    yield "large-data.jpg", side_by_side(titled | {"True": names["truth"][400:]}, np.s_[:240, :240])


def instances(names):
    image, found = names["images"][-1], names["found"]
    titled = {
        "New image": image / image.max(),
        "Found": label2rgb(found, colors=COLOURS),
        "True": label2rgb(names["labels"][-1], colors=COLOURS),
    }
    yield "instances.png", side_by_side(titled)


def upscale(names):
    small = Image.fromarray(np.uint8(np.round(255 * names["small"])))
    nearest, bicubic = (
        np.asarray(small.resize(names["large"].shape[1::-1], method)) / 255
        for method in (Image.Resampling.NEAREST, Image.Resampling.BICUBIC)
    )
    titled = {"Small": nearest, "Bicubic": bicubic, "Result": names["large"]}
    yield "upscale.jpg", side_by_side(titled)


def pairs(names):
    blurred, sharp = names["blurred"][0], names["sharp"][0]
    titled = {"Blurred": blurred, "Result": names["sharpened"], "Original": sharp}
    yield "pairs.jpg", side_by_side(titled, np.s_[30:230, 130:330])


def images(names):
    stacks = names["counts"], tifffile.imread("clean/stack.tif")
    titled = {
        name: np.vstack([stack[z, 80:240, :160] - 100.0 for stack in stacks])
        for z, name in enumerate(names["images"].names)
    }
    yield "images.jpg", side_by_side(titled, white=50)


def export(names):
    ours, theirs = names["run"].predict(names["noisy"]), names["output"][0].transpose(1, 2, 0)
    titled = {"Noisy": names["noisy"], "run.predict": ours, "ONNX Runtime": theirs}
    with zipfile.ZipFile("denoiser.zip") as package:
        store("export-cover.jpg", Image.open(package.open("cover.jpg")))
    yield "export.jpg", side_by_side(titled, np.s_[60:280, 120:340])


def batches(names):
    shown = names["shown"][0]
    shown.refresh()
    shown.slot.value = 0
    yield "batches.png", shown.figure((WIDTH, 1.7))


def training_step(names):
    figure = Figure((WIDTH, 1.3), layout="constrained")
    for axes, image, label in zip(
        figure.subplots(1, 8), names["drawn"], names["wanted"], strict=True
    ):
        axes.imshow(image, vmin=-1, vmax=1)
        axes.set_title(["across", "down"][label], fontsize=10)
        axes.set_axis_off()
    yield "training-step.png", figure


def gpu(names):
    times = Counter()
    for row in names["profile"].rows:
        times[row.operation] += row.milliseconds
    kinds, milliseconds = zip(*reversed(times.most_common()), strict=True)
    figure = Figure((WIDTH, 2.2), layout="constrained")
    axes = figure.subplots()
    axes.barh(kinds, 100 * np.array(milliseconds) / times.total())
    axes.set_xlabel(f"% of a step's time, on the device {names['run'].device!r}")
    axes.spines[["top", "right"]].set_visible(False)
    yield "gpu.png", figure


def sweeps(names):
    yield "sweeps.png", nk.SweepPanel(names["sweep"]).figure((WIDTH, 3))
    yield "compare.png", names["shown"][-1].figure((WIDTH, 3))


def panel(file: str, height: float, width: float = WIDTH):
    """Draws the first panel that a page shows."""
    return lambda names: [(file, names["shown"][0].figure((width, height)))]


DRAWINGS = {
    "tutorial": tutorial,
    "guides/denoise": denoise,
    "guides/self-denoise": self_denoise,
    "guides/segment": segment,
    "guides/volumes": volumes,
    "guides/large-data": large_data,
    "guides/instances": instances,
    "guides/classify": panel("classify.png", 3),
    "guides/upscale": upscale,
    "guides/pairs": pairs,
    "guides/images": images,
    "guides/dashboard": panel("layers.png", 2.8, width=5.5),
    "guides/steering": panel("steering.png", 4.2),
    "guides/logging": panel("logging.png", 4.8),
    "guides/rewinding": panel("rewinding.png", 3),
    "guides/saving": panel("saving.png", 2.4),
    "guides/sweeps": sweeps,
    "guides/own-model": panel("own-model.jpg", 4),
    "guides/pytorch": panel("pytorch.png", 4.8),
    "guides/batches": batches,
    "guides/training-step": training_step,
    "guides/export": export,
    "guides/gpu": gpu,
}
COMMAND_LINE = "guides/command-line"


def store(name: str, image: Image.Image) -> None:
    """Saves a picture in few bytes: a photo as JPEG, and a plot or a screenshot with a palette."""
    image = image.convert("RGB")
    if name.endswith(".jpg"):
        image.save(IMAGES / name, quality=85, optimize=True)
    else:
        image.quantize(dither=Image.Dither.NONE).save(IMAGES / name, optimize=True)
    print("wrote", name, flush=True)


def draw(page: str) -> None:
    path = manual.DOCS / f"{page}.md"
    if page == COMMAND_LINE:
        manual.write_noisy_images(Path("noisy"))
        cli.main(manual.commands(path)[0])
        store("command-line.jpg", Image.open("my-run/reconstructions.png").reduce(2))
        return
    for name, figure in DRAWINGS[page](manual.execute(path)):
        figure.savefig(file := io.BytesIO(), format="png", dpi=DPI, facecolor="white")
        store(name, Image.open(file))


if __name__ == "__main__":
    for page in sys.argv[1:] or [*DRAWINGS, COMMAND_LINE]:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            draw(page)
            for run in nk.runs():
                run.close()
