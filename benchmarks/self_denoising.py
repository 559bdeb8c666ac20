"""The preset "self-denoise" beside the best Gaussian blur, which is chosen with the truth.

python -m benchmarks.self_denoising microscopes FOLDER  raw/ and truth/ as in the FMD set, whose
                                                        names start with the kind of microscope
python -m benchmarks.self_denoising correlated SET12    four kinds of made-up noise, in one folder
python -m benchmarks.self_denoising spots               the share of their light that spots keep
python -m benchmarks.self_denoising series              a made-up film, and the same frame by frame

`benchmarks.denoising self` scores it on independent noise.
"""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import tifffile
from scipy.ndimage import gaussian_filter, uniform_filter1d

import nbkit as nk

KINDS = {
    "independent": lambda white: white,
    "along rows": lambda white: uniform_filter1d(white, 5, axis=1),
    "along columns": lambda white: uniform_filter1d(white, 3, axis=0),
    "along both": lambda white: gaussian_filter(white, 0.8),
}
RATIOS, SPOT_WIDTH, APERTURE = (1, 1.5, 2, 3, 5), 1.3, 4


def trained(source, **options) -> nk.Run:
    start = time.perf_counter()
    (run := nk.preset("self-denoise", source, **options)).fit(progress=False)
    print(f"{run.steps_done:,} steps, {time.perf_counter() - start:.0f} s", flush=True)
    return run


def psnr(results, truths) -> float:
    errors = [np.square(r.clip(0, 1) - t).mean() for r, t in zip(results, truths, strict=True)]
    return float(np.mean(-10 * np.log10(errors)))


def best_blur(noisy, truths) -> tuple[float, float]:
    """Return the PSNR and the deviation of the one blur that suits these planes best."""
    widths = np.arange(0.5, 4.01, 0.1)
    return max((psnr([gaussian_filter(x, w) for x in noisy], truths), w) for w in widths)


def compare(name: str, run: nk.Run, noisy: list, truths: list) -> None:
    ours, (blur, width) = (
        psnr([run.predict(x)[..., 0] for x in noisy], truths),
        best_blur(noisy, truths),
    )
    print(
        f"{name}: {ours:.2f} dB, {ours - blur:+.2f} beside the best blur ({blur:.2f} at "
        f"{width:.1f} pixels). Raw: {psnr(noisy, truths):.2f}"
    )


def microscopes(folder: Path, options: dict) -> None:
    run = trained(folder / "raw", **options)
    raw, truth = (nk.get_images(folder / part, "L") for part in ("raw", "truth"))
    kinds = [name.split("_")[0] for name in raw.names]
    for kind in sorted(set(kinds)):
        chosen = [i for i, own in enumerate(kinds) if own == kind]
        compare(kind, run, *([side[i][..., 0] for i in chosen] for side in (raw, truth)))


def correlated(folder: Path, options: dict) -> None:
    rng, truths = np.random.default_rng(0), [x[..., 0] for x in nk.get_images(folder, "L")]
    noisy = {}
    for kind, shaped in KINDS.items():
        noises = (shaped(rng.normal(size=truth.shape)) for truth in truths)
        noisy[kind] = [
            np.float32(t + 0.1 * n / n.std()) for t, n in zip(truths, noises, strict=True)
        ]
    run = trained([image for images in noisy.values() for image in images], **options)
    for kind, images in noisy.items():
        compare(kind, run, images, truths)


def bell(shape: tuple[int, ...], centre: np.ndarray, width: float) -> np.ndarray:
    return np.exp(-np.square(np.indices(shape).T - centre).sum(axis=-1).T / (2 * width**2))


def background(rng: np.random.Generator, side: int) -> np.ndarray:
    """Return about 20 photons a pixel, which vary slowly."""
    field = gaussian_filter(rng.normal(size=(side, side)), 16, mode="wrap")
    return 20 * np.exp(0.3 * field / field.std())


def spots(options: dict) -> None:
    """A spot's ratio is that of its peak to the deviation of the background's noise."""
    rng, side, images, empty, every = np.random.default_rng(0), 256, [], [], []
    for number in range(16):
        empty.append(background(rng, side))
        photons = empty[-1].copy()
        for cell in np.ndindex(side // 32, side // 32):
            centre, ratio = 32 * np.array(cell) + rng.uniform(10, 22, 2), rng.choice(RATIOS)
            shape = bell(photons.shape, centre, SPOT_WIDTH)
            spot = ratio * np.sqrt(empty[-1][tuple(centre.astype(int))]) * shape
            inside = np.nonzero(shape >= np.exp(-(APERTURE**2) / (2 * SPOT_WIDTH**2)))
            every.append((ratio, number, inside, spot[inside].sum()))
            photons += spot
        images.append((rng.poisson(photons).astype(np.uint16), photons))
    run = trained([counts for counts, _ in images], **options)
    methods = {"self-denoise": lambda counts: 65535 * run.predict(counts)[..., 0]}
    for width in 1, 1.5, 2.5:
        methods[f"a blur of {width}"] = lambda counts, w=width: gaussian_filter(1.0 * counts, w)
    methods["raw"] = lambda counts: 1.0 * counts
    print(f"The light within {APERTURE} pixels, at ratios of {RATIOS}; and the error in photons")
    for name, method in methods.items():
        results, sums = [method(counts) for counts, _ in images], {r: np.zeros(2) for r in RATIOS}
        for ratio, number, inside, flux in every:
            sums[ratio] += (results[number] - empty[number])[inside].sum(), flux
        error = np.sqrt(np.mean([(r - t) ** 2 for r, (_, t) in zip(results, images, strict=True)]))
        shares = " ".join(f"{found / true:4.0%}" for found, true in sums.values())
        print(f"{name:>14}: {shares}; {error:.2f}")


def series(options: dict) -> None:
    """Still texture, spots that move 3 pixels a frame, and flashes of one frame, in photons.

    Each pixel also has an offset of its own, which stays from frame to frame.
    """
    rng, frames, side = np.random.default_rng(0), 48, 128
    texture = gaussian_filter(rng.normal(size=(side, side)), 2, mode="wrap")
    still = background(rng, side) * np.exp(0.3 * texture / texture.std())
    moving, flashes = np.zeros((2, frames, side, side))
    for start, angle in zip(rng.uniform(0, side, (8, 2)), rng.uniform(0, 7, 8), strict=True):
        for time_point in range(frames):
            centre = (start + 3 * time_point * np.array([np.sin(angle), np.cos(angle)])) % side
            moving[time_point] += 20 * bell(still.shape, centre, 1.5)
    for frame in flashes:
        frame += sum(20 * bell(still.shape, at, 1.5) for at in rng.uniform(0, side, (4, 2)))
    truth, pattern = still + moving + flashes, rng.normal(0, 2, still.shape)
    with tempfile.TemporaryDirectory() as folder:
        noisy, path = np.float32(rng.poisson(truth) + pattern), Path(folder) / "film.tif"
        tifffile.imwrite(path, noisy, imagej=True, metadata={"axes": "TYX"})
        print(f"raw: an error of {(noisy - truth).std():.2f} photons")
        for dims in 2, 3:
            trained(path, dims=dims, **options).restore(path, Path(folder) / str(dims))
            error = tifffile.imread(Path(folder) / str(dims) / path.name) - truth

            def share(of: np.ndarray, error: np.ndarray = error) -> float:
                return float((error * of).sum() / np.square(of).sum())

            echoes = np.roll(flashes, 1, axis=0) + np.roll(flashes, -1, axis=0)
            print(
                f"dims={dims}: an error of {error.std():.2f} photons. Moving spots keep "
                f"{1 + share(moving):.0%} of their height and flashes {1 + share(flashes):.0%}. "
                f"The frames beside a flash get {share(echoes):.0%} of it. "
                f"{share(np.broadcast_to(pattern, truth.shape)):.0%} of the fixed pattern stays."
            )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    on_files, made_up = [microscopes, correlated], [spots, series]
    functions = {function.__name__: function for function in on_files + made_up}
    parser.add_argument("what", choices=functions)
    parser.add_argument("folder", nargs="?", type=Path)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    function = functions[given.what]
    if (function in on_files) != (given.folder is not None):
        parser.error(f"{given.what} takes {'a' if function in on_files else 'no'} folder")
    function(*filter(None, [given.folder]), {"steps": given.steps, "seed": given.seed})


if __name__ == "__main__":
    main()
