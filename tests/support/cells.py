"""Made-up micrographs whose clean images and masks are known."""

import numpy as np
from scipy import ndimage


def cells(count, side=64, seed=0):
    """Return images in 0..1 and their labels: large discs (1), and specks (2) on about 2%.

    Specks are as bright as discs, so that only their size tells them apart.
    """
    rng, (y, x) = np.random.default_rng(seed), np.mgrid[:side, :side]
    labels = np.zeros((count, side, side), np.uint8)
    for mask in labels:
        for label, radius, share in (1, 9, 0.2), (2, 2, 0.02):
            for _ in range(200):
                distance = np.hypot(*(np.array([y, x]) - rng.integers(0, side, (2, 1, 1))))
                if (mask == label).mean() < share and not mask[distance <= radius + 3].any():
                    mask[distance <= radius] = label
    images = ndimage.gaussian_filter(0.15 + 0.6 * (labels > 0), 0.7, axes=(1, 2))
    return images.astype(np.float32), labels


def photon_counts(images, peak, seed=0):
    return np.random.default_rng(seed).poisson(peak * images).astype(np.uint16)


def scribbles(labels):
    """Return the labels plus one along a few lines, and 0 elsewhere."""
    drawn = np.zeros_like(labels)
    drawn[:, 5::21] = labels[:, 5::21] + 1
    return drawn
