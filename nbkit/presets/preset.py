"""Assembles a run for a task from nothing but the images."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from nbkit.base import checks
from nbkit.batches import Batches, Crops
from nbkit.batches.as_batches import as_held_out
from nbkit.batches.cutting import self_supervision
from nbkit.batches.cutting.crop_setup import large_enough, with_one_depth
from nbkit.batches.preprocessing import Noise, checked_noise
from nbkit.images import ImageSet, get_pairs
from nbkit.images.sets.find import as_images
from nbkit.images.sets.pairs import pairs_and_inputs, scale_of
from nbkit.images.units import survey
from nbkit.images.units.units import UNIT
from nbkit.optim import Adam, AdamW, PolySchedule, Schedule, WarmupSchedule
from nbkit.presets import (
    classify,
    instances,
    labelling,
    masks,
    models,
    painting,
    scaling,
    self_denoise,
    sizes,
    volumes,
)
from nbkit.presets.earlier_run import EarlierRun
from nbkit.run import Run, view_of
from nbkit.run.control import commands
from nbkit.run.recipe import validation_interval

ANY_NOISE, NOISE_POWER = (0.0, 0.2), 3
STEPS_PER_EPOCH = 100
VALIDATION_SHARE = 0.05
SHARE_FOR_CLASSES = 0.25
"""Counting a validated batch as a step. A classifier's costs a third of one."""
FEW_PHOTOS = 50


def preset(
    task: str,
    source: Any,
    *,
    targets: Any = None,
    model: Any = None,
    model_size: str = "auto",
    steps: int | None = None,
    noise: Noise | None = None,
    scale: int | None = None,
    classes: Sequence[int | str] | Mapping[str, int | str] | None = None,
    ignore: Any = "auto",
    blank: str = "auto",
    normalize: Any = "auto",
    axes: str | None = None,
    dims: int | None = None,
    size: int | tuple[int, ...] | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    **options: Any,
) -> Run:
    """Return a run that is ready for `fit()` or `start()`, with a model that suits the images.

    The channels, the normalisation, the crop size and the held-out images come from the files.

    Args:
        task: "autoencode", "denoise", "self-denoise" to learn from noisy images alone, "upscale",
            "pairs" to learn from inputs to `targets`, "segment", "instances" to find and measure
            single objects, or "classify".
        source: An `ImageSet`, or anything that `get_images` takes. For "denoise" these are clean
            images, to which noise is added. For "classify" they are in a folder for each class,
            and those may be inside the folders train and val.
        targets: The partners of `source`, matched as by `get_pairs`. "pairs" needs them,
            and "upscale" takes them as the large images. For "segment" they are masks with one
            value or colour for each class, which only some images need have. For "instances" they
            give each object its own number or colour, and the background 0. Without any,
            "segment" waits for strokes from `Annotate` or `Run.label`.
        model: For "classify", a PyTorch module to fine-tune. If its last layer has another number
            of outputs, the run's copy gets a new one. That layer is a group of the optimizer, and
            the rest, the group "default", learns at a tenth of its rate.
        model_size: "small", which trains in minutes on a CPU, or "large", with the crops, batch
            and length that suit a GPU, and there in bfloat16. "auto" is "large" on a GPU. A run
            that `directory` holds keeps its size, and all else that was chosen for it.
        steps: How long to train. The schedule ends there. A run without masks has no end.
        noise: For "denoise", the standard deviation as a share of the images' range or, if it is
            above 1, in counts; or `(low, high)`. By default every level up to 0.2.
        scale: For "upscale", how many times larger to make the height and width. By default 2.
        classes: For "segment", the masks' values or colours that are classes, such as `[0, 1, 2]`
            or `["#000000", "#ff0000"]`. By default they are told from the masks. Or the classes'
            names, such as `["background", "cell"]`, or a dict from names to values or colours.
            For "classify", the folders to use, in order.
        ignore: The count in `targets` that marks a pixel as unlabelled, or None. In label images
            it may be a colour. By default it is, for "segment", any 255 or -1 that stands beside
            class numbers, and for "instances" any negative number.
        blank: For "segment", "instances" and "pairs", whether a wholly blank mask is "unlabelled"
            or "background". By default it is unlabelled in a stack that is only partly drawn, or
            if the images of blank masks show what the other masks mark.
        normalize: As for `Crops`. By default "segment" and "instances" scale each image or stack
            by its own percentiles, and "percentile" gives one scale for all, where counts matter.
            For "classify" it may be `{"mean": ..., "std": ...}`, as a pretrained `model` expects.
        axes: As for `get_images`.
        dims: 2 to take each slice by itself, or 3 for volumes. By default 3 if most of the data is
            in stacks of at least 16 slices along a Z axis, or for "self-denoise" a T axis.
        size: The side of a training crop along Y and X, or `(z, y, x)`. For "classify", the
            side that images are resized to.
        batch_size: The number of crops in a step.
        learning_rate: Adam's rate at the top of the schedule.
        options: Passed to `Run`, such as `seed`, `device`, `precision`, `directory` and `on`.

    Example:
        >>> import nbkit as nk
        >>> run = nk.preset("denoise", nk.sample_images()[:3], noise=0.1, steps=300)
        >>> run.fit(progress=False)
        >>> scores = run.evaluate()
        >>> scores["psnr"] > scores["baseline_psnr"] + 4
        True
    """
    task = checks.choice("preset: task", task, sizes.TASKS)
    blank = checks.choice("preset: blank", blank, masks.BLANK)
    for name, is_given, owner in [
        ("noise", noise is not None, "denoise"),
        ("scale", scale is not None, "upscale"),
        ("classes", classes is not None and task != "classify", "segment"),
        ("model", model is not None, "classify"),
        ("targets", targets is not None and task == "classify", "pairs"),
        ("ignore", not masks.is_auto(ignore) and task == "classify", "segment"),
        ("blank", blank != "auto" and task not in ("pairs", "instances"), "segment"),
    ]:
        if is_given and task != owner:
            raise ValueError(f"preset: {name}= is for the task {owner!r}, and not for {task!r}.")
    if model is not None and model_size != "auto":
        raise ValueError(
            "preset: model_size= is for nbkit's own network. With model=, leave it out."
        )
    earlier = EarlierRun.of(options)
    is_painted = painting.is_asked_for(task, source, targets)
    if is_painted and earlier is None and masks.is_auto(model_size):
        model_size = sizes.SMALL
    model_size, precision = sizes.choose(model_size, options, earlier)
    options.setdefault("precision", precision)
    if task == "classify":
        defaults = sizes.TASKS[task][model_size] if model is None else sizes.FINE_TUNING
        images, _ = _images(task, source, None, axes, classify.mode_for(model))
        volumes.axis_for(task, images, dims)
        classes, train, held_out = classify.parts(
            images, classes, earlier, "validation" not in options
        )
        batch_size = defaults.batch_size if batch_size is None else batch_size
        labels = classify.data_for(
            train, classes, model, size, defaults.size, batch_size, normalize
        )
        if options.setdefault("validation", held_out) is not None:
            classify.add_scores(options)
        steps = sizes.steps_to_classify(defaults, len(train)) if steps is None else steps
        rate = defaults.learning_rate if learning_rate is None else learning_rate
        model, optimizer = classify.model_and_optimizer(
            model, labels, model_size == sizes.LARGE, rate, _schedule(steps, labels, options)
        )
        return _ready(model, labels, optimizer, "cross_entropy", steps, options)
    images, every = _images(task, source, targets, axes)
    if is_painted and dims is None and earlier is None and not isinstance(size, tuple | list):
        dims = 2
    along = volumes.axis_for(task, images, dims, size, earlier)
    found = labelling.read(task, images, along, classes, ignore, blank, normalize, earlier)
    images, classes, ignore = found.images, found.classes, found.ignore
    if found.objects and along is None and dims is None and earlier is None:
        volumes.check_for_objects_across_pages(images, ignore)
    of_objects = found.objects.scale(model_size, along) if found.objects else None
    defaults = sizes.defaults_for(task, model_size, along)
    if of_objects:
        defaults = of_objects.defaults(defaults, along)
    elif task == "self-denoise" and earlier and not earlier.data.get("simulate_noise"):
        defaults = self_denoise.EARLIER_DEFAULTS
    elif task == "segment" and along and (is_painted or 4 * len(images.labelled()) <= len(images)):
        defaults = volumes.for_few_slices(defaults)
    elif is_painted and model_size == sizes.SMALL:
        defaults = painting.DEFAULTS
    if along and earlier and earlier.along:  # It may have left out stacks that count here.
        size = earlier.data["size"] if size is None else size
        defaults = defaults._replace(batch_size=earlier.data["batch_size"])
    if scale is None:
        is_paired = images.targets is not None and classes is None
        scale = scale_of(images) if is_paired else 2 if task == "upscale" else 1
    scale = checks.integer("preset: scale", scale, at_least=2 if task == "upscale" else 1)
    if noise is None:
        noise = ANY_NOISE if task == "denoise" else 0
    noise = checked_noise("preset: noise", noise)

    stride = self_supervision.STRIDE if task == "self-denoise" else 1
    batch_size = defaults.batch_size if batch_size is None else batch_size
    batch_size = checks.integer("preset: batch_size", batch_size, at_least=1)
    sides = volumes.crop_size(images, along, size, defaults, batch_size, scale, stride)
    train, _ = large_enough(images, sides, scale, stride)
    if along == "Z":
        volumes.check_voxel_sizes(train)
    span = max(sides[-2:]) * stride * (scale if train.targets is None else 1)
    train, held_out = found.parts(train, along, earlier, "validation" not in options, span)
    options.setdefault("validation", held_out)
    if size is None and train.entries[0].top is not None:  # A strip has been cut off.
        sides = volumes.crop_size(train, along, size, defaults, batch_size, scale, stride)
    if along:  # What is left to train on may be thinner.
        sides = min(sides[0], max(map(len, train.volumes(along)))), *sides[1:]
    if size is None and of_objects:
        sides = tuple(side - side % 2**of_objects.skipped or side for side in sides)
    normalize, level = scaling.choose(task, train.labelled(), noise, ignore, normalize, earlier)
    supervision = self_denoise.supervision(train, sides, earlier) if task == "self-denoise" else {}
    if task == "segment":
        others = painting.others(every, images, [train, held_out], earlier)
        supervision = {"class_names": found.names, "unlabelled": others}
    has_labels = ignore is not None or task in masks.LABELLED or train.labelled() is not train
    data = Crops(
        train,
        sides,
        batch_size,
        noise=level,
        noise_power=NOISE_POWER if noise == ANY_NOISE else 1,
        scale=scale,
        shuffle_channels=not is_painted and _has_few_colours(train),
        sampling="labels" if has_labels else "uniform",
        ignore=ignore,
        classes=classes,
        instances=task == "instances",
        along=along or "Z",
        steps_per_epoch=STEPS_PER_EPOCH,
        normalize=normalize,
        **supervision,
    )
    if data.simulate_noise:
        self_denoise.check_for_stripes(data)

    if is_painted and steps is None:
        schedule: Schedule = WarmupSchedule(painting.WARMUP)
    else:
        steps = sizes.default_steps(task, model_size, train, defaults) if steps is None else steps
        schedule = _schedule(steps, data, options)
    learning_rate = defaults.learning_rate if learning_rate is None else learning_rate
    # With Adam's usual 0.999, one large gradient throws these networks back by several decibels.
    # The gradients deep inside a large one are as small as Adam's usual eps, which would damp them.
    eps = 1e-12 if model_size == sizes.LARGE else 1e-8
    kind = functools.partial(AdamW, wdecay=defaults.wdecay) if defaults.wdecay else Adam
    optimizer = kind(learning_rate, beta2=0.95, eps=eps, schedule=schedule)
    large = model_size == sizes.LARGE
    if of_objects:
        model = instances.network(data, large, of_objects)
    elif is_painted and not (large or along):
        model = painting.network(data)
        options.setdefault("ema", painting.EMA)  # The others' BatchNorm does not suit an average.
    else:
        model = models.for_task(task, data, large)
    return _ready(model, data, optimizer, _loss(task, data), steps, options)


def _schedule(steps: int, data: Batches, options: dict[str, Any]) -> Schedule:
    batches = checks.integer("accumulate", options.get("accumulate", 1), at_least=1)
    steps = checks.integer("preset: steps", steps, at_least=1)
    epochs = steps / math.ceil(data.steps_per_epoch / batches)
    return WarmupSchedule(epochs / 20, then=PolySchedule(epochs, 1))


def _ready(
    model: Any, data: Batches, optimizer: Any, loss: Any, steps: int | None, options: dict[str, Any]
) -> Run:
    """Return the run, with any `steps` as its target."""
    if options.get("training_step") is None:
        options.setdefault("loss", loss)
    if "validate_every" not in options:
        options["validate_every"] = max((steps or 0) // 40, 25, _least_interval(data, options))
    run = Run(model, data, optimizer, **options)
    if steps is not None and view_of(run).status.end is None and run.steps_done <= steps:
        view_of(run).call(commands.SetTarget(steps))
    return run


def _images(
    task: str, source: Any, targets: Any, axes: str | None, mode: str = "auto"
) -> tuple[ImageSet, ImageSet]:
    """Return the images with any targets, and every image, also if it has no mask."""
    if isinstance(source, ImageSet) and axes not in (None, source.axes):
        raise ValueError("preset: an ImageSet has its axes already. Pass axes= to get_images.")
    if targets is None:
        images = every = as_images(source, mode, axes)
    elif task in masks.LABELLED:
        images, every = pairs_and_inputs(source, targets, axes)
    else:
        images = every = get_pairs(source, targets, "auto", axes=axes)
    if len(images) == 0:
        raise ValueError("preset: source is empty. Give a set with at least one image.")
    if images.targets is None and task in ("pairs", "instances"):
        raise ValueError(f"preset: the task {task!r} needs targets=, or a source from get_pairs.")
    if task in masks.LABELLED and images.targets is not None and images.targets.mode != "labels":
        raise ValueError(
            f"preset: {task!r} needs masks that keep their own numbers. Give their folder as "
            "targets=, or read them with the mode 'labels'."
        )
    if images.targets is not None and task in ("autoencode", "denoise", "self-denoise"):
        raise ValueError(f"preset: {task!r} makes its own targets. With yours, use 'pairs'.")
    return images, every


def _has_few_colours(images: ImageSet) -> bool:
    """Return whether a model would shift colours that these few photos happen to lack."""
    if images.targets is not None or len(images) >= FEW_PHOTOS:
        return False
    return survey.fit_units("preset", with_one_depth(images), None).kind == "colour"


def _least_interval(data: Batches, options: dict[str, Any]) -> int:
    """Return the fewest steps between validations that keep them to their share of the work."""
    if options["validation"] is None:
        return 1
    held_out = as_held_out(options["validation"], data, "validation")
    samples = options.get("validation_samples")
    if samples is not None:
        samples = checks.integer("validation_samples", samples, at_least=1)
    share = VALIDATION_SHARE if isinstance(data, Crops) else SHARE_FOR_CLASSES
    return validation_interval(held_out, data.batch_size, samples, share)


def _loss(task: str, data: Crops) -> Any:
    """Return the squared error where it is safe, as it gives the best PSNR, or else a robust loss.

    Hot pixels, misaligned pairs and the noisiest of many levels would dominate a squared error.
    """
    targets = data.preprocessing.targets
    if task == "segment":
        return {"cross_entropy": 1, "dice": 1} if data.images.targets else painting.loss()
    if task == "self-denoise":  # Charbonnier would learn the median, which for Poisson is darker.
        return "huber"
    if targets.mask:
        return "bce"
    is_even = task != "pairs" and targets.range == UNIT and not isinstance(data.noise, tuple)
    return "mse" if is_even else "charbonnier"
