"""Train a model on a folder of images. Run the same command again to go on after a stop."""

from __future__ import annotations

import argparse
import hashlib
import math
import re
import shlex
import signal
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import nbkit as nk
from nbkit.app import verdict
from nbkit.app.words import TASKS
from nbkit.base import checks, files
from nbkit.base.tables import one_line
from nbkit.batches import manifest
from nbkit.cli import different_run, flags
from nbkit.images.sets.pairs import labelled_pairs
from nbkit.presets import sizes
from nbkit.presets.masks import LABELLED
from nbkit.run import view_of
from nbkit.run.io.autosave import SaveError
from nbkit.run.io.checkpoint import AUTOSAVE
from nbkit.run.recipe import PRECISIONS
from nbkit.run.scores import caveats, written
from nbkit.run.scoring import improvement

RUNS, PICTURE = Path("nbkit-runs"), "reconstructions.png"
_ARGUMENTS = (
    *("steps", "size", "batch_size", "learning_rate", "seed", "axes"),
    *("noise", "scale", "ignore", "classes", "blank", "normalize", "dims"),
)
"""The flags that go to `preset` as they are."""


def _label(text: str) -> int | str:
    return text if text.startswith("#") else int(text)


def _ignored(text: str) -> int | str | None:
    try:
        return None if text == "none" else _label(text)
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give a whole number, a '#rrggbb' colour or none, not {text!r}"
        ) from None


def _sides(text: str) -> int | tuple[int, ...]:
    try:
        first, *others = map(int, re.split("[x×]", text))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"give one side, or all as in 16x64x64, not {text!r}"
        ) from None
    return (first, *others) if others else first


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "folder",
        metavar="FOLDER",
        help="a folder, glob or zip of images; for classify, a folder for each class",
    )
    add("--task", choices=list(sizes.TASKS), required=True, help="what to learn")
    add(
        "--targets",
        metavar="FOLDER",
        help="the masks for segment, the label images for instances, or the partners for pairs",
    )
    add(
        "--dims",
        type=flags.whole_number,
        choices=[2, 3],
        default=argparse.SUPPRESS,
        help="2 takes stacks slice by slice, and 3 as volumes (default: 3 from 16 slices on)",
    )
    add(
        "--directory",
        metavar="DIR",
        type=Path,
        help=f"where the run saves itself (default: a folder in {RUNS})",
    )
    add("--model-size", choices=sizes.MODEL_SIZES, help="default: large on a GPU, or else small")
    add("--precision", choices=PRECISIONS, help="default: bf16 for a large model on a GPU with it")
    add("--steps", type=flags.whole_number, help="default: the preset's")
    add(
        "--size",
        type=_sides,
        help="a crop's side or all three, as in 16x64x64; for classify an image's side "
        "(default: the preset's)",
    )
    add("--batch-size", type=flags.whole_number, help="default: the preset's")
    add("--learning-rate", type=flags.number, help="Adam's (default: the preset's)")
    add("--noise", type=flags.number, help="for denoise, the level to remove, such as 0.1")
    add(
        "--scale",
        type=flags.whole_number,
        help="for upscale, how many times to enlarge (default: 2)",
    )
    add(
        "--ignore",
        type=_ignored,
        default=argparse.SUPPRESS,
        help="the targets' value for unlabelled pixels, or none (default: told from the masks)",
    )
    add(
        "--classes",
        nargs="+",
        default=argparse.SUPPRESS,
        help="for segment, the masks' values or '#rrggbb' colours; for classify, the folders",
    )
    add(
        "--blank",
        choices=["auto", "unlabelled", "background"],
        default=argparse.SUPPRESS,
        help="for segment, instances and pairs, what a wholly blank mask means (default: auto)",
    )
    add(
        "--normalize",
        choices=["percentile", "per-image"],
        default=argparse.SUPPRESS,
        help="one scale for all images, or one for each (default: for segment per-image)",
    )
    add("--mode", default="auto", help="auto, RGB, L or native (default: %(default)s)")
    flags.add_axes_and_device(parser)
    add("--seed", type=flags.whole_number, default=0, help="default: %(default)s")
    add("--out", type=Path, help=f"a picture of some results (default: {PICTURE}, in DIR)")


def _check_flags(options: argparse.Namespace) -> None:
    """Raise for a mistake that shows before any file is read."""
    task = options.task
    if "classes" in options and task != "classify":
        try:
            options.classes = list(map(_label, options.classes))
        except ValueError:
            raise ValueError("--classes takes the masks' numbers, or '#rrggbb' colours.") from None
    if options.steps is not None:
        checks.integer("--steps", options.steps, at_least=1)
    if options.targets is None and task == "segment":
        raise ValueError(
            "--task segment needs --targets FOLDER, with the masks. If you have none, paint them: "
            f"run nbkit dashboard {shlex.quote(options.folder)} and choose “{TASKS[task].title}”."
        )
    if options.targets is None and task in ("pairs", *LABELLED):
        raise ValueError(f"--task {task} needs --targets FOLDER.")
    if options.targets is not None and task not in ("pairs", *LABELLED, "upscale"):
        raise ValueError("--targets goes with --task pairs, segment, instances or upscale.")
    for name, owner in ("noise", "denoise"), ("scale", "upscale"):
        if getattr(options, name) is not None and task != owner:
            raise ValueError(f"--{name} goes with --task {owner}.")
    if (out := options.out) is not None:
        checks.choice("The ending of --out", out.suffix.lower(), [".png", ".jpg", ".pdf", ".svg"])
        if not out.parent.is_dir():
            raise FileNotFoundError(f"--out: there is no folder {out.parent}. Make it first.")


def _default_directory(task: str, images: nk.ImageSet, arguments: Mapping[str, Any]) -> Path:
    """Return a folder that is the same for the same images and arguments."""
    # The default rate counts as 0.002, so that runs which earlier releases began are found.
    arguments = {**arguments, "learning_rate": arguments["learning_rate"] or 2e-3}
    contents = [manifest.content_of(side) for side in filter(None, [images, images.targets])]
    content = contents, sorted(arguments.items())
    return RUNS / f"{task}-{hashlib.sha256(repr(content).encode()).hexdigest()[:8]}"


def _inputs(options: argparse.Namespace) -> nk.ImageSet:
    """Return the images in the folder, but for the pictures that this command draws."""
    images = nk.get_images(options.folder, options.mode, axes=options.axes)
    out = options.out and options.out.resolve()

    def is_drawn(path: Path) -> bool:
        if out and path.name == out.name and path.resolve() == out:
            return True
        return path.name == PICTURE and path.with_name(AUTOSAVE).exists()

    places = (entry.origin.location() for entry in images.entries)
    return images.subset([i for i, at in enumerate(places) if not (at and is_drawn(at[0]))])


def _images(options: argparse.Namespace) -> nk.ImageSet:
    """Return the inputs, with any targets."""
    images = _inputs(options)
    if options.task in LABELLED:
        return labelled_pairs(images, options.targets, options.axes)
    if options.targets is not None:
        inputs = images if Path(options.folder).is_dir() else options.folder
        return nk.get_pairs(inputs, options.targets, options.mode, axes=options.axes)
    return images


def _make_run(options: argparse.Namespace, images: nk.ImageSet) -> nk.Run:
    given = {name: value for name, value in vars(options).items() if name in _ARGUMENTS}
    chosen = {"model_size": options.model_size, "precision": options.precision}
    given |= {name: value for name, value in chosen.items() if value not in (None, "auto")}
    directory = options.directory or _default_directory(options.task, images, given)
    try:
        return nk.preset(options.task, images, directory=directory, device=options.device, **given)
    except ValueError as error:
        raise different_run.in_flags(error, directory) from None


def _draw(run: nk.Run, path: Path) -> None:
    from nbkit.plots.rendering.drawing import still
    from nbkit.plots.rendering.sheet import Box
    from nbkit.run.reporting import report

    results = report.results(view_of(run), 4)
    is_classifier = view_of(run).recipe.is_classifier
    width, height = (720, 400) if is_classifier else (560, 61 + 141 * len(results[0][1].names))
    figure = still([(*r[:2], Box(i * width, 0, width, height)) for i, r in enumerate(results)])
    with files.replacing(path) as file:
        figure.savefig(file, format=path.suffix[1:].lower(), dpi=192)


def _in_words(scores: Mapping[str, float]) -> str:
    if improvement.has_objects(scores):
        shown = {key: written(value, ".3f") for key, value in scores.items()}
        return (
            f"F1 {shown['f1']}, precision {shown['precision']}, recall {shown['recall']}, mean IoU "
            f"{shown['mean_iou']}. It finds {scores['found_objects']:,.0f} objects, where "
            f"{scores['true_objects']:,.0f} are labelled."
        )
    if "iou" in scores:
        classes = [key.removeprefix("iou/") for key in scores if key.startswith("iou/")]
        shown = {key: written(value, ".3f") for key, value in scores.items()}
        guessing = f" (guessing: {shown['baseline_iou']})" * math.isfinite(scores["baseline_iou"])
        return f"mean IoU {shown['iou']}{guessing}." + "".join(
            f"\n  class {c}: IoU {shown[f'iou/{c}']}, Dice {shown[f'dice/{c}']}" for c in classes
        )
    if "baseline_accuracy" in scores:
        text = f"{scores['accuracy']:.1%} right (guessing: {scores['baseline_accuracy']:.1%})"
        text += f", AUC {written(scores['auc'], '.3f')}" if "auc" in scores else ""
        return f"{text}." + "".join(
            f"\n  {one_line(row['name'])}: {count} images, recall {recall}, precision {precision}"
            for row in verdict.of_labels(scores)[1]
            for count, recall, precision in [row["scores"]]
        )
    if "removed" in scores:
        return f"it removes noise of {scores['removed']:.1%} of the images' range."
    text = f"PSNR {scores['psnr']:.1f} dB, SSIM {scores['ssim']:.3f}"
    if "baseline_psnr" in scores:
        text += f" (doing nothing: {scores['baseline_psnr']:.1f} dB)"
    if scores.get("blank_psnr", -math.inf) > scores.get("baseline_psnr", -math.inf):
        text += f" (a blank image: {scores['blank_psnr']:.1f} dB)"
    return f"{text}."


def main(options: argparse.Namespace) -> int:
    _check_flags(options)
    images = _images(options)
    run = _make_run(options, images)
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with run:
            return _train(run, len(images), options)
    except SaveError as error:
        raise OSError(f"{error.facts} {_rescue(run)}") from error
    except KeyboardInterrupt:
        print(f"\nStopped at step {run.steps_done:,}. The same command goes on.", file=sys.stderr)
        raise
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _rescue(run: nk.Run) -> str:
    """Try to save a run on some other disk, as this process ends. Say what came of it."""
    if not run.steps_done:
        return "Nothing was trained. Free some space, or give another --directory."
    for parent in lambda: files.state_folder("rescued"), tempfile.gettempdir:
        with suppress(OSError):
            folder = Path(tempfile.mkdtemp(prefix="nbkit-run-", dir=parent()))
            try:
                run.save(folder / AUTOSAVE)
            except OSError:
                folder.rmdir()
                raise
            return f"The run is in {folder} instead. To use it, give that as --directory."
    return "No other disk took it, so that training is lost. Free some space, and train again."


def _train(run: nk.Run, found: int, options: argparse.Namespace) -> int:
    recipe, status = view_of(run).recipe, view_of(run).status
    train = recipe.data.image_set
    assert train is not None
    assert run.directory is not None
    view_of(run).driver.check_saved()  # Before any time is spent.
    where = f"({status.device}), saving to {run.directory}"
    crops = " × ".join(map(str, recipe.data.x_shape[:-1]))
    what = f"slices, in volumes of {crops}" if recipe.data.along else "images"
    print(f"Training on {len(train)} of {found} {what} {where}.", flush=True)
    if recipe.model.name == sizes.LARGE:
        print("The model is the large one. --model-size small is quicker.", flush=True)
    if is_training := run.steps_done < (status.end or 0):
        run.fit()
    if run.state == "diverged":
        return 1
    _draw(run, picture := options.out or run.directory / PICTURE)
    view = view_of(run)
    scores = improvement.measure(view.scored, view.model(), view.device)
    label = "Held out" if recipe.is_held_out else "Training image"
    print(f"{label}: {_in_words(scores)}", *caveats(scores), sep="\n")
    if is_training and recipe.is_held_out and not recipe.is_classifier and recipe.task.has_truth:
        print("These scores are of whole images. The progress bar's are of crops, and so differ.")
    print(verdict.headline(options.task, scores)[1], *verdict.advice(scores))
    print(f"Wrote {picture}.")
    print(f"The model is {run.directory / AUTOSAVE}. Apply it with nbkit restore.")
    return 0
