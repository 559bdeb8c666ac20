"""Made the files beside it with Zeiss's pylibCZIrw 6.1.0, which the tests do not need.

Their pixels are the ramps below, and they are under nbkit's licence.
"""

from pathlib import Path

import numpy as np

STACK = (np.arange(2 * 3 * 2 * 12 * 20).reshape(2, 3, 2, 12, 20) * 7 % 4096).astype(np.uint16)
"""TZCYX."""
COLOURS = np.arange(12 * 20 * 3).reshape(12, 20, 3) * [1, 5, 11]
COMPRESSIONS = {
    "raw": "uncompressed:",
    "zstd0": "zstd0:ExplicitLevel=3",
    "zstd1": "zstd1:ExplicitLevel=3;PreProcess=HiLoByteUnpack",
}

if __name__ == "__main__":
    from pylibCZIrw import czi

    for name, compression in COMPRESSIONS.items():
        path = str(Path(__file__).with_name(f"{name}.czi"))
        with czi.create_czi(path, exist_ok=True, compression_options=compression) as file:
            for t, z, c in np.ndindex(STACK.shape[:3]):
                file.write(STACK[t, z, c], (-5, 100), {"T": t, "Z": z, "C": c}, scene=0)
            for left in 50, 65:  # A mosaic of two tiles.
                file.write(COLOURS.astype(np.uint8)[..., ::-1].copy(), (left, 0), scene=1)
            file.write(COLOURS.astype(np.uint16)[..., ::-1].copy(), (200, 0), scene=2)
            file.write_metadata("", {0: "DAPI", 1: "GFP"}, 2.5e-7, 2.5e-7, 2e-6)
