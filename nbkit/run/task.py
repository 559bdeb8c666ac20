"""What a model is trained to do, as far as scoring its outputs depends on that."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from nbkit.batches import Batches
from nbkit.graph.spatial import is_image
from nbkit.nn.encoding import probabilities
from nbkit.nn.objective import OutputSpec


class Task(NamedTuple):
    """The head, the score and the baseline that a run's data and loss call for."""

    head: str | None
    """The function that turns logits into probabilities: "sigmoid", "softmax" or none."""
    terms: tuple[str, ...]
    """The names under which a step's phases, and the terms of their losses, are logged."""
    metric: str | None
    """The built-in score: "psnr", "accuracy", "iou" for listed classes, "f1" for objects,
    "relative_error" where the targets are no truth, or none if outputs and targets differ in
    shape."""
    has_images: bool
    """Whether the targets are images or volumes, and not vectors."""
    has_baseline: bool
    """Whether an input, enlarged if need be, can be scored as if it were the output."""
    channels: int
    """Of the model's output."""
    weights: tuple[tuple[str, float | None], ...]
    """The terms whose weights can be changed, each with its own: None if it has several."""
    classes: tuple[int, ...] = ()
    """The value that the masks hold for each class, if they were listed."""
    ignored: tuple[int, ...] = ()
    """Class numbers that the loss does not count."""
    class_names: tuple[str, ...] = ()
    """Of the listed classes: the masks' values or colours, or the images' folders."""
    output_shape: tuple[int, ...] = ()
    """Of one sample."""
    phases: Mapping[str | None, tuple[str, ...]] = {None: ()}
    """The terms of each phase of a step, by the group that it trains: None for all."""
    has_output: bool = True
    """Whether the batches are `(x, y)`, and the model gives a prediction for their x."""

    @classmethod
    def of(cls, outline: OutputSpec, data: Batches, ignored: tuple[int, ...]) -> Task:
        x, y, (output, head, phases, weights, *_) = data.x_shape, data.y_shape, outline
        terms = tuple(
            name for group in phases for name in (group, *phases[group]) if name is not None
        )
        if repeated := [name for name in terms if terms.count(name) > 1]:
            raise ValueError(f"training_step logs two values as loss/{repeated[0]}. Rename a term.")
        if output is None:
            weighted = tuple(weights.items())
            return cls(
                None, terms, None, False, False, 0, weighted, phases=phases, has_output=False
            )
        metric = "accuracy" if head else "psnr" if output == y else None
        classes = data.preprocessing.targets.classes
        if classes and head != "softmax":
            raise ValueError(
                "Data with classes= needs an output for each class, and a loss that takes their "
                "softmax, such as 'cross_entropy'."
            )
        if classes and output[-1] != len(classes):
            raise ValueError(
                f"The data has {len(classes)} classes, but the model {output[-1]} outputs. Give "
                f"its last layer out_channels={len(classes)}."
            )
        labels = data.preprocessing.targets.labels
        if labels and head and output != (len(labels) if head == "softmax" else len(labels) - 1,):
            raise ValueError(
                f"The data has {len(labels)} classes, but the model's output has the shape "
                f"{output}. Give it {len(labels)} outputs, and use loss='cross_entropy'."
            )
        if data.preprocessing.targets.are_objects and head != "sigmoid":
            raise ValueError(
                "Data with instances=True needs two outputs, and a loss that takes their sigmoid, "
                "such as 'bce'."
            )
        if classes:
            metric = "iou"
        elif data.preprocessing.targets.are_objects:
            metric = "f1"
        elif data.self_supervised and metric == "psnr":
            metric = "relative_error"
        comparable = (
            data.layout.is_plain
            and metric == "psnr"
            and is_image(y)
            and len(x) == len(y)
            and (*x[:-3], x[-1]) == (*y[:-3], y[-1])
        )
        channels = math.prod(output[-1:])
        return cls(
            head,
            terms,
            metric,
            is_image(y),
            comparable,
            channels,
            tuple(weights.items()),
            classes,
            (*ignored, *outline.ignored),
            tuple(data.preprocessing.targets.class_names),
            output,
            phases,
        )

    @property
    def has_phases(self) -> bool:
        """Whether a step has several losses. They may be opposed, so their sum need not fall."""
        return len(self.phases) > 1

    @property
    def has_truth(self) -> bool:
        """Whether the targets are what a perfect model would give."""
        return self.metric != "relative_error"

    @property
    def finds_objects(self) -> bool:
        """Whether the outputs are the maps from which single objects are found."""
        return self.metric == "f1"

    @property
    def is_segmentation(self) -> bool:
        return self.head is not None and self.has_images and not self.finds_objects

    @property
    def labels_sequences(self) -> bool:
        """Whether each place of a sequence has a class, as for a language model."""
        return self.head is not None and len(self.output_shape) == 2

    @property
    def is_classifier(self) -> bool:
        """Whether each sample is of exactly one class."""
        is_exclusive = self.head == "softmax" or (self.head == "sigmoid" and self.channels == 1)
        return is_exclusive and len(self.output_shape) == 1

    @property
    def validation_metrics(self) -> tuple[str, ...]:
        """The scores that every validation logs beside the loss."""
        if self.finds_objects:
            return "f1", "precision", "recall", "mean_iou"
        if self.head:
            return ("accuracy", "iou", "baseline_iou") if self.has_images else ("accuracy",)
        return (self.metric,) if self.metric and self.has_images else ()

    def predictions(self, outputs: np.ndarray) -> np.ndarray:
        """Return a model's raw outputs as metrics and panels get them: never as logits."""
        return probabilities(outputs, self.head)

    def classes_of(self, output: np.ndarray, target: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return the predicted and the true classes, from probabilities, and where they count.

        A target that is no class, such as NaN or -100, does not.
        """
        if self.head == "sigmoid":
            return output > 0.5, target > 0.5, ~np.isnan(target)
        true = target if target.shape[-1] == 1 else target.argmax(axis=-1, keepdims=True)
        counted = (true >= 0) & (true < max(output.shape[-1], 2)) & ~np.isin(true, self.ignored)
        counted &= ~np.isnan(target).any(axis=-1, keepdims=True)
        return output.argmax(axis=-1, keepdims=True), true, counted
