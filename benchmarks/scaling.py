"""Whether costs grow in proportion to the job: each is measured at one size and at ten times that.

Where another library does the same work, it is timed on the larger job too.
"""

import multiprocessing
import os
import resource
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image

import nbkit as nk


def timed(work):
    start = time.perf_counter()
    result = work()
    return time.perf_counter() - start, result


def vectors(width=8):
    return nk.Arrays(np.random.default_rng(0).random((16, width), np.float32), batch_size=4)


def report(what, small, large, peer=""):
    print(f"{what}: {small:.2f} s and {large:.2f} s, {large / small:.1f} times{peer}", flush=True)


def layers(folder):
    def start(count):
        model = nk.Sequential(*(nk.Dense(8) if i % 2 else nk.Tanh() for i in range(count)))
        return min(timed(lambda: nk.Run(model, vectors(), nk.Adam()).step())[0] for _ in range(3))

    def lower():
        blocks = (layer for _ in range(34) for layer in (nk.Conv(8, 3), nk.BatchNorm(), nk.GELU()))
        images = nk.Arrays(np.zeros((2, 8, 8, 8), np.float32), batch_size=2)
        return timed(lambda: nk.Run(nk.Sequential(*blocks), images, nk.Adam()).step())[0]

    print(f"From 102 unbuilt layers to the end of their first step: {lower():.2f} s")
    report("The first step of 200 and of 2,000 layers", start(200), start(2000))


def files(folder):
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 3), np.uint8)
    Image.fromarray(pixels).save(folder / "first.jpg")
    content = (folder / "first.jpg").read_bytes()
    for number in range(100_000):
        path = folder / f"all/{number // 10_000}/{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)

    def with_pillow():
        sizes = []
        for path in sorted((folder / "all").rglob("*.jpg")):
            with Image.open(path) as image:
                sizes.append(image.size)
        return sizes

    (small, _), (large, images) = (
        timed(lambda p=p: nk.get_images(folder / p)) for p in ("all/0", "all")
    )
    peer, sizes = timed(with_pillow)
    assert len(images) == len(sizes)
    report("Indexing 10,000 and 100,000 files", small, large, f"; Pillow's open {peer:.2f} s")


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def save_and_load(path, width):
    data = vectors(width)
    run = nk.Run(nk.Sequential(nk.Dense(width), nk.Dense(width)), data, nk.Adam())
    run.step(1)
    before = resident()
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    saving, _ = timed(lambda: run.save(path))
    extra = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    expected = run.model.state_dict()["1.weight"]
    run.close()
    loading, loaded = timed(lambda: nk.Run.load(path, data))
    assert np.array_equal(loaded.model.state_dict()["1.weight"], expected)
    return saving, loading, extra / 1e6


def with_pytorch(path, width):
    import torch

    def make():
        model = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Linear(width, width))
        return model, torch.optim.Adam(model.parameters())

    def save():
        with path.open("wb") as file:
            torch.save([part.state_dict() for part in parts], file)
            file.flush()
            os.fsync(file.fileno())

    def load():
        for part, state in zip(make(), torch.load(path), strict=True):
            part.load_state_dict(state)

    parts = make()
    parts[0](torch.ones(4, width)).sum().backward()
    parts[1].step()
    return timed(save)[0], timed(load)[0]


def parameters(folder):
    def measure(width, side=save_and_load):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(side, folder / "run.nbkit", width).result()

    peer = [f"; PyTorch {seconds:.2f} s" for seconds in measure(5100, with_pytorch)]
    small, large = measure(1612), measure(5100)
    megabytes = (folder / "run.nbkit").stat().st_size / 1e6
    report("Saving 5.2 M and 52 M parameters with Adam", small[0], large[0], peer[0])
    print(
        f"  with {small[2]:.0f} and {large[2]:.0f} MB more memory; the file has {megabytes:.0f} MB"
    )
    report("Loading them", small[1], large[1], peer[1])


def edits(folder):
    def make(count):
        with nk.Run(nk.Dense(8), vectors(), nk.Adam(), directory=folder / str(count)) as run:
            run.step(1)
            for number in range(count):
                run.set(learning_rate=1e-3 / (1 + number))
        assert len(nk.Run.load(folder / str(count), vectors()).edits) == count

    times = (timed(lambda count=count: make(count))[0] for count in (500, 5000))
    report("500 and 5,000 edits to a halted run with autosave", *times)


if __name__ == "__main__":
    for part in layers, files, parameters, edits:
        if part.__name__ in (sys.argv[1:] or [part.__name__]):
            with tempfile.TemporaryDirectory() as made:
                part(Path(made))
