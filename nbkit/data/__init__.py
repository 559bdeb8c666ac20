"""From files to batches: reading images, cropping them, and the ring that feeds a run."""

from nbkit.data.arrays import Arrays
from nbkit.data.crops import Crops
from nbkit.data.find import get_images
from nbkit.data.images import ImageSet
from nbkit.data.loader import GPULoader
from nbkit.data.pairs import get_pairs
from nbkit.data.random_crops import create_rand_crop_batch
from nbkit.data.samples import sample_images
from nbkit.data.source import Batches

__all__ = [
    "Arrays",
    "Batches",
    "Crops",
    "GPULoader",
    "ImageSet",
    "create_rand_crop_batch",
    "get_images",
    "get_pairs",
    "sample_images",
]
