"""Train image networks in Jupyter, and watch and steer them while they run.

The names here are nbkit's public interface. Panels and clusters load their libraries when first
used.
"""

import importlib
from typing import TYPE_CHECKING, Any

from nbkit.backend.cpu.threads import set_threads
from nbkit.backend.cuda import set_tf32
from nbkit.base.arguments import argument
from nbkit.batches import Arrays, Crops, GPULoader, LabelledImages, create_rand_crop_batch
from nbkit.experiments.saved_runs import experiments
from nbkit.images import ImageSet, get_images, get_pairs, sample_images
from nbkit.interop.torch.user_model import from_torch
from nbkit.nn import (
    GELU,
    Attention,
    Autoencoder,
    AvgPool,
    BatchNorm,
    ColourPrior,
    Conv,
    ConvTranspose,
    CycleSpinning,
    Decoder,
    Dense,
    Dropout,
    Embedding,
    Encoder,
    Flatten,
    GlobalAvgPool,
    GroupNorm,
    Identity,
    Layer,
    LayerNorm,
    LeakyReLU,
    Loss,
    MaxPool,
    Module,
    Parallel,
    Parameter,
    PixelShuffle,
    ReLU,
    Reshape,
    Residual,
    Sequential,
    Sigmoid,
    SiLU,
    Tanh,
    UNet,
    Upsample,
    check_gradients,
)
from nbkit.optim import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    CosineSchedule,
    DefaultSchedule,
    ExpSchedule,
    GradientDescentMomentum,
    MultiOptimizer,
    OneCycleSchedule,
    Optimizer,
    PiecewiseSchedule,
    PolySchedule,
    PowerSchedule,
    RMSProp,
    Schedule,
    StepSchedule,
    TorchOptimizer,
    WarmupSchedule,
    to_optimizer,
    to_schedule,
)
from nbkit.presets import preset
from nbkit.run import Run, TensorBoard, early_stopping, every, load_model, reduce_on_plateau, runs

if TYPE_CHECKING:
    from nbkit.cluster import Cluster, WorkerSession
    from nbkit.cluster.connect import connect
    from nbkit.experiments.sweeps.sweep import sweep
    from nbkit.panels import (
        Annotate,
        ConfusionPanel,
        Dashboard,
        LatentPanel,
        LayerPanel,
        LoaderPanel,
        LossPanel,
        ReconstructionPanel,
        SchedulePanel,
    )
    from nbkit.panels.cluster import ClusterPanel
    from nbkit.panels.inspecting.compare import compare
    from nbkit.panels.sweep import SweepPanel

__version__ = "0.3.0"

__all__ = [
    "GELU",
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Annotate",
    "Arrays",
    "Attention",
    "Autoencoder",
    "AvgPool",
    "BatchNorm",
    "Cluster",
    "ClusterPanel",
    "ColourPrior",
    "ConfusionPanel",
    "Conv",
    "ConvTranspose",
    "CosineSchedule",
    "Crops",
    "CycleSpinning",
    "Dashboard",
    "Decoder",
    "DefaultSchedule",
    "Dense",
    "Dropout",
    "Embedding",
    "Encoder",
    "ExpSchedule",
    "Flatten",
    "GPULoader",
    "GlobalAvgPool",
    "GradientDescentMomentum",
    "GroupNorm",
    "Identity",
    "ImageSet",
    "LabelledImages",
    "LatentPanel",
    "Layer",
    "LayerNorm",
    "LayerPanel",
    "LeakyReLU",
    "LoaderPanel",
    "Loss",
    "LossPanel",
    "MaxPool",
    "Module",
    "MultiOptimizer",
    "OneCycleSchedule",
    "Optimizer",
    "Parallel",
    "Parameter",
    "PiecewiseSchedule",
    "PixelShuffle",
    "PolySchedule",
    "PowerSchedule",
    "RMSProp",
    "ReLU",
    "ReconstructionPanel",
    "Reshape",
    "Residual",
    "Run",
    "Schedule",
    "SchedulePanel",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "StepSchedule",
    "SweepPanel",
    "Tanh",
    "TensorBoard",
    "TorchOptimizer",
    "UNet",
    "Upsample",
    "WarmupSchedule",
    "WorkerSession",
    "argument",
    "check_gradients",
    "compare",
    "connect",
    "create_rand_crop_batch",
    "early_stopping",
    "every",
    "experiments",
    "from_torch",
    "get_images",
    "get_pairs",
    "load_model",
    "preset",
    "reduce_on_plateau",
    "runs",
    "sample_images",
    "set_tf32",
    "set_threads",
    "sweep",
    "to_optimizer",
    "to_schedule",
]

_LATER = {
    "Cluster": "cluster",
    "WorkerSession": "cluster",
    "connect": "cluster",
    "sweep": "experiments.sweeps",
    "ClusterPanel": "panels.cluster",
    "SweepPanel": "panels.sweep",
}
"""Where the names that load on first use are, if not in `panels`."""

_IN_OTHER_LIBRARIES = {
    "Linear": "Dense(units)",
    "Conv2d": "Conv(out_channels, kernel)",
    "Conv2D": "Conv(out_channels, kernel)",
    "ConvTranspose2d": "ConvTranspose(out_channels, kernel, stride)",
    "Conv2DTranspose": "ConvTranspose(out_channels, kernel, stride)",
    "BatchNorm1d": "BatchNorm()",
    "BatchNorm2d": "BatchNorm()",
    "MaxPool2d": "MaxPool(kernel)",
    "AvgPool2d": "AvgPool(kernel)",
    "MultiheadAttention": "Attention(heads)",
}


def __getattr__(name: str) -> Any:
    from nbkit.base.checks import suggest

    if name in _IN_OTHER_LIBRARIES:
        raise AttributeError(
            f"nbkit has no {name!r}. Use nk.{_IN_OTHER_LIBRARIES[name]}: the input's size is "
            "inferred."
        )
    if name in ("ModuleList", "ModuleDict", "ParameterList"):
        raise AttributeError(f"nbkit has no {name!r}. In an nk.Module, use a plain list or dict.")
    if name not in __all__:
        raise AttributeError(f"nbkit has no {name!r}. {suggest(name, __all__)}")
    return getattr(importlib.import_module(f"nbkit.{_LATER.get(name, 'panels')}"), name)


def __dir__() -> list[str]:
    return list(__all__)
