"""Made-up objects, and an independent way to score found ones."""

import numpy as np
from scipy import ndimage
from scipy.optimize import linear_sum_assignment

import nbkit as nk
from nbkit.images.objects import maps
from nbkit.images.units.units import OBJECTS, Units
from nbkit.nn.encoding import Encoding


def balls(shape, count, radius, seed=0, spacing=None):
    """A label image of discs or balls, which are flattened where they touch."""
    rng, centres = np.random.default_rng(seed), []
    spacing = np.array(spacing or [1] * len(shape))
    for centre in rng.uniform(0, shape, (50 * count, len(shape))) * spacing:
        if all(np.linalg.norm(centre - other) > 1.7 * radius for other in centres):
            centres.append(centre)
    grid = np.moveaxis(np.indices(shape), 0, -1) * spacing
    distances = np.array([np.linalg.norm(grid - centre, axis=-1) for centre in centres[:count]])
    return np.where(distances.min(axis=0) < radius, distances.argmin(axis=0) + 1, 0)


def picture(labels, seed=0):
    """What a microscope might show of some objects, which are dimmer at their edges."""
    rng, depth = np.random.default_rng(seed), true_maps(labels)[..., 1]
    clean = 300 + (labels > 0) * 600 + 1500 * depth
    return rng.normal(ndimage.gaussian_filter(clean, 0.5), 40).astype(np.uint16)


def finder(rank, channels=1):
    """A model that reads both maps off the first channel of a `drawing`."""
    model = nk.Sequential(nk.Conv(2, 1))
    model.build((*[8] * rank, channels))
    state = {key: np.zeros_like(value) for key, value in model.state_dict().items()}
    weight, bias = state.values()
    weight[:, 0], bias[:] = np.reshape([100, 8], (2, *[1] * rank)), [-10, -5]
    model.load_state_dict(state)
    targets = Units(dtype="float32", kind=OBJECTS, mask=True)
    vars(model)["image_encoding"] = Encoding(targets=targets, head="sigmoid", paired=True)
    return model


def drawing(labels):
    return np.uint16(65535 * (0.2 * (labels > 0) + 0.8 * true_maps(labels)[..., 1]))


def true_maps(labels, spacing=None):
    return maps.unpacked(maps.packed(np.asarray(labels, np.int32), spacing))


def assigned_scores(pairs):
    """Score (found, true) label images by the best assignment on all their IoUs."""
    ious, found_count, true_count = [], 0, 0
    for found, true in pairs:
        ours, theirs = ([side == n for n in np.unique(side) if n] for side in (found, true))
        table = np.array([[(a & b).sum() / (a | b).sum() for b in theirs] for a in ours])
        table = table.reshape(len(ours), len(theirs))
        table[table < 0.5] = 0
        ious += [iou for iou in table[linear_sum_assignment(-table)] if iou]
        found_count, true_count = found_count + len(ours), true_count + len(theirs)
    return {
        "f1": 2 * len(ious) / (found_count + true_count),
        "precision": len(ious) / found_count,
        "recall": len(ious) / true_count,
        "mean_iou": np.mean(ious),
    }


def are_same_objects(first, second):
    """Whether two label images differ only in their objects' numbers."""
    pairs = np.unique(np.stack([np.ravel(first), np.ravel(second)]), axis=1)
    is_one_to_one = all(len(set(side)) == pairs.shape[1] for side in pairs.tolist())
    return is_one_to_one and np.array_equal(first == 0, second == 0)
