"""From images, arrays and datasets to the batches that a run trains on.

`Crops`, `Arrays` and `datasets/` each fill batch n from the seed and n alone, as `Batches` says.
In `loading/`, a thread puts those batches into a ring of buffers, from which the run reads.
"""

from nbkit.batches.arrays import Arrays
from nbkit.batches.batches import Batches
from nbkit.batches.crops import Crops
from nbkit.batches.labelled_images import LabelledImages
from nbkit.batches.loading.loader import GPULoader
from nbkit.batches.rand_crop_batch import create_rand_crop_batch

__all__ = ["Arrays", "Batches", "Crops", "GPULoader", "LabelledImages", "create_rand_crop_batch"]
