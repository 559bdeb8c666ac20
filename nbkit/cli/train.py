"""Train an autoencoder or a denoiser on a folder of images, and draw its reconstructions."""

from __future__ import annotations

import argparse
from pathlib import Path

import nbkit as nk
from nbkit.base import checks
from nbkit.run import view_of
from nbkit.run.analysis import figures
from nbkit.run.control import commands


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="FOLDER", help="a folder, glob or zip of images")
    add("--steps", type=int, default=2000, help="default: %(default)s")
    add("--size", type=int, help="a crop's side (default: the preset's)")
    add("--batch-size", type=int, help="default: the preset's")
    add("--learning-rate", type=float, default=2e-3, help="Adam's (default: %(default)s)")
    add("--noise", type=float, default=0.0, help="learn to remove this much noise, such as 0.1")
    add("--mode", default="auto", help="auto, RGB, L or native (default: %(default)s)")
    add("--axes", help="the files' axes, such as ZYX, if their tags do not give them")
    add("--device", default="auto", help="auto, cuda, cpu or reference (default: %(default)s)")
    add("--seed", type=int, default=0, help="default: %(default)s")
    add("--out", type=Path, default=Path("reconstructions.png"), help="default: %(default)s")


def main(options: argparse.Namespace) -> int:
    from nbkit.plots.drawing import still
    from nbkit.plots.reconstruction import ReconstructionDrawing
    from nbkit.plots.sheet import Box

    steps = checks.integer("--steps", options.steps, at_least=1)
    checks.choice(
        "The ending of --out", options.out.suffix.lower(), [".png", ".jpg", ".pdf", ".svg"]
    )
    if not options.out.parent.is_dir():
        raise FileNotFoundError(f"--out: there is no folder {options.out.parent}. Make it first.")
    images = nk.get_images(options.folder, options.mode, axes=options.axes)
    names = "size", "batch_size", "learning_rate", "device", "seed"
    given = {name: getattr(options, name) for name in names}
    task = "denoise" if options.noise else "autoencode"
    run = nk.preset(task, images, steps=steps, noise=options.noise or None, **given)
    train, held_out = (
        getattr(d, "images", None)
        for d in (view_of(run).recipe.data, view_of(run).recipe.validation)
    )
    assert train is not None
    print(
        f"Training on {len(train)} of {len(images)} images ({view_of(run).status.device}).",
        flush=True,
    )
    run.fit()
    if run.state == "diverged":
        return 1

    preview = view_of(run).call(commands.Preview(4))
    shown = figures.reconstructions(preview, figures.display_of(view_of(run).recipe))
    still([(ReconstructionDrawing, shown, Box(0, 0, 560, 625))]).savefig(options.out, dpi=192)
    scores = run.evaluate((train if held_out is None else held_out)[:16])
    which = "Training image" if held_out is None else "Held out"
    print(f"{which}: PSNR {scores['psnr']:.1f} dB, SSIM {scores['ssim']:.3f}. Wrote {options.out}.")
    return 0
