"""Steps of small networks over channels, kernels, strides, dilations and batch sizes.

Against the faster of PyTorch's two memory formats, eager, as compiling each case would take long.
"""

import torch

import nbkit as nk
from benchmarks.steps import compare
from benchmarks.workloads import Workload
from nbkit.backend.cpu.threads import get_threads

CASES = [(channels, 3, 1, 1, batch) for channels in (1, 3, 9, 24, 40, 100) for batch in (1, 16)]
CASES += [(24, kernel, 1, 1, 8) for kernel in (1, 5, 7)] + [(100, 1, 1, 1, 8), (3, 7, 1, 1, 8)]
CASES += [(40, 3, 2, 1, 8), (9, 5, 3, 1, 8), (24, 3, 1, 2, 8), (40, 3, 1, 8, 4), (100, 3, 2, 2, 2)]


def workload(channels: int, kernel: int, stride: int, dilation: int, batch: int) -> Workload:
    def model() -> nk.Layer:
        middle = nk.Conv(channels, kernel, stride, dilation=dilation)
        last = nk.ConvTranspose(3, stride, stride)
        return nk.Sequential(nk.Conv(channels, 1), nk.ReLU(), middle, nk.ReLU(), last)

    return Workload(model, batch, 48)


def main() -> None:
    torch.set_num_threads(get_threads())
    ratios = {}
    for case in CASES:
        times = compare(workload(*case), ["eager", "contiguous"], rounds=3, seconds=0.1)
        ours = times.pop("nbkit")
        ratios[case] = min(times.values()) / ours
        print("channels {}, kernel {}, stride {}, dilation {}, batch {}:".format(*case), end=" ")
        print(f"{ours:.2f} ms, {ratios[case]:.2f}x", flush=True)
    print(f"the worst of {len(ratios)} is {min(ratios.values()):.2f}x")


if __name__ == "__main__":
    main()
