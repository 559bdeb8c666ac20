"""Denoisers beside non-local means, on noise that is not clipped, with results clipped to 0..1.

python -m benchmarks.denoising preset TRAIN400 SET12   the preset, in grey at noise 25/255
python -m benchmarks.denoising blind TRAIN400 SET12    the preset without a level, at many levels
python -m benchmarks.denoising readme SET5             the README's example, in colour at noise 0.1

Published on Set12 at 25/255: DnCNN 30.44 dB (Zhang et al., 2017).
"""

import argparse
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from skimage.restoration import denoise_nl_means

import nbkit as nk

README = Path(__file__).parent.parent / "README.md"


def score(denoise: Callable[[np.ndarray], np.ndarray], images: nk.ImageSet, level: float) -> float:
    """Return the mean PSNR. Every denoiser gets the same noise."""
    rng, scores = np.random.default_rng(0), []
    for image in images:
        noisy = (image + rng.normal(0, level, image.shape)).astype(np.float32)
        result = denoise(noisy).reshape(image.shape).clip(0, 1)
        scores.append(-10 * np.log10(max(np.square(result - image).mean(), 1e-10)))
    return float(np.mean(scores))


def best_non_local_means(images: nk.ImageSet, level: float) -> float:
    """Return its score with the best of twelve settings, chosen on the test images themselves."""
    return max(
        score(
            lambda x, p=patch, d=distance, h=h: denoise_nl_means(
                x, p, d, h * level, sigma=level, channel_axis=-1
            ),
            images,
            level,
        )
        for patch, distance, h in itertools.product([3, 5], [6, 11], [0.4, 0.6, 0.8])
    )


def readme_run(seed: int) -> nk.Run:
    """Start the README's example as it is printed, but for the seed and the dashboard."""
    (code,) = re.findall(r"```python\n(.*?)nk\.Dashboard", README.read_text(), re.S)
    scope: dict = {}
    exec(code.replace("validation=", f"seed={seed}, validation="), scope)
    return scope["run"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("what", choices=["preset", "blind", "readme"])
    parser.add_argument("folders", nargs="+")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seeds", type=int, default=1)
    options = parser.parse_args()
    test = nk.get_images(options.folders[-1], "RGB" if options.what == "readme" else "L")
    level = 0.1 if options.what == "readme" else 25 / 255
    for seed in range(options.seeds):
        start = time.perf_counter()
        if options.what == "readme":
            (run := readme_run(seed)).wait()
        else:
            noise = level if options.what == "preset" else None
            arguments = {"noise": noise, "steps": options.steps, "seed": seed}
            (run := nk.preset("denoise", options.folders[0], **arguments)).fit(progress=False)
        took = f"{run.steps_done:,} steps, {time.perf_counter() - start:.0f} s"
        print(f"seed {seed}: {score(run.predict, test, level):.2f} dB ({took})", flush=True)
        for counts in (0, 1, 2, 3, 5, 15, 50) if options.what == "blind" else ():
            before, after = (score(f, test, counts / 255) for f in (np.array, run.predict))
            print(f"  noise {counts}/255: from {before:.2f} to {after:.2f} dB", flush=True)
    print(f"non-local means: {best_non_local_means(test, level):.2f} dB")


if __name__ == "__main__":
    main()
