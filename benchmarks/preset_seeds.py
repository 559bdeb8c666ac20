"""Whether any preset depends on its seed: python -m benchmarks.preset_seeds TRAIN TEST

Each preset trains from five seeds, and is scored by `run.evaluate` on the test images. For "pairs"
the inputs are the images blurred, with noise.
"""

import argparse

import numpy as np
from scipy.ndimage import gaussian_filter

import nbkit as nk


def degraded(images: nk.ImageSet) -> nk.ImageSet:
    rng = np.random.default_rng(0)
    blurred = (gaussian_filter(image, (1, 1, 0)) for image in images)
    noisy = (image + rng.normal(0, 0.02, image.shape) for image in blurred)
    return nk.get_images([(255 * image.clip(0, 1)).round().astype(np.uint8) for image in noisy])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--tasks", nargs="*")
    parser.add_argument("--steps", type=int, default=2000)
    options = parser.parse_args()
    train, test = nk.get_images(options.train), nk.get_images(options.test)
    tasks = {
        "denoise": (train, {"noise": 0.1}, test),
        "upscale": (train, {"scale": 3}, test),
        "autoencode": (train, {}, test),
        "pairs": (degraded(train).with_targets(train), {}, degraded(test).with_targets(test)),
    }
    for task in options.tasks or tasks:
        source, arguments, held_out = tasks[task]
        scores = []
        for seed in range(5):
            with nk.preset(task, source, steps=options.steps, seed=seed, **arguments) as run:
                run.fit(progress=False)
                scores.append(run.evaluate(held_out))
        listed = ", ".join(f"{each['psnr']:.2f}" for each in scores)
        print(f"{task}: {listed} dB", flush=True)


if __name__ == "__main__":
    main()
