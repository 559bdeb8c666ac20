"""2,000 Adam steps on the sample photos, scored on photos never seen, beside PyTorch's."""

import time

import numpy as np
import torch

import nbkit as nk
from nbkit.backend.cpu.threads import get_threads
from tests.support.twins import to_torch, twin

STEPS = 2000


def main() -> None:
    torch.set_num_threads(get_threads())
    train, held_out = nk.sample_images().split(0.3)
    data = nk.Crops(train, size=32, batch_size=16, steps_per_epoch=STEPS)
    model = nk.Autoencoder(nk.Encoder([32, 64], 16), nk.Decoder([64, 32], 3)).build(data.x_shape)
    adam = nk.Adam(2e-3, schedule=nk.CosineSchedule(1))

    start = time.perf_counter()
    run = nk.Run(model, data, adam, device="cpu")
    run.fit(STEPS, progress=False)
    seconds = time.perf_counter() - start
    print(f"nbkit   {run.evaluate(held_out)['psnr']:.1f} dB in {seconds:.1f} s")

    module = twin(model, torch.float32).to(memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(module.parameters(), fused=True)
    start = time.perf_counter()
    for step in range(STEPS):
        x = to_torch(data.batch(step)[0], torch.float32)
        optimizer.param_groups[0]["lr"] = adam.rate(step / STEPS)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(module(x), x).backward()
        optimizer.step()
    seconds = time.perf_counter() - start
    model.load_state_dict(module.state_dict())
    errors = [np.square(model.predict(image).clip(0, 1) - image).mean() for image in held_out]
    print(f"PyTorch {np.mean(-10 * np.log10(errors)):.1f} dB in {seconds:.1f} s")


if __name__ == "__main__":
    main()
