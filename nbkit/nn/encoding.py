"""How the values that a trained model sees and gives relate to those in the user's images."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from nbkit.batches import Batches
from nbkit.images.formats.voxels import VoxelSize
from nbkit.images.objects import maps
from nbkit.images.objects.watershed import Thresholds
from nbkit.images.units.units import Units

LEAST_NOISE = 0.07
"""Below this share of its greatest noise, a denoiser cannot tell noise from grain."""
RESEMBLANCE = 0.5
"""The correlation with its input from which a target counts as a better copy of that."""
_ALWAYS_STORED = 11
"""So many fields of `Encoding`, and of `Units`, are in the hash by which a result knows its model.
Later ones count only where they are used, so that a new field makes no result stale."""


def probabilities(output: np.ndarray, head: str | None) -> np.ndarray:
    """Turn logits into probabilities, in place. Without a `head` the output is left as it is."""
    if head == "sigmoid":
        output[...] = 0.5 + 0.5 * np.tanh(0.5 * output)
    elif head == "softmax":
        output -= output.max(axis=-1, keepdims=True)
        np.exp(output, out=output)
        output /= output.sum(axis=-1, keepdims=True)
    return output


@dataclass(frozen=True)
class Encoding:
    """What a model was trained on. The defaults, for a model that was not, change no value."""

    inputs: Units = field(default_factory=Units)
    targets: Units = field(default_factory=Units)
    head: str | None = None
    """"sigmoid" or "softmax" if the loss took the output as logits."""
    paired: bool = False
    """Whether the targets were data of their own, and so may have other units than the inputs."""
    adds_colour: bool = False
    """Whether it learnt to make colour from grey, so that a grey input gets a colour result."""
    converts: bool = True
    """False if a transform rescaled the inputs, so that those of `predict` are taken as read."""
    noise: float = 0.0
    """The greatest standard deviation of the noise on the inputs, after normalisation."""
    axes: dict[str, str] = field(default_factory=dict)
    """The axes that the user gave for the training files, by the letters that those files had."""
    as_planes: bool = True
    """Whether ambiguous files were taken as measurements, and not as pictures."""
    resembles: bool = False
    """Whether paired grey targets looked like their inputs, as cleaner or larger ones do."""
    least_noise: float = 0.0
    """A denoiser for all levels leaves alone images with less noise, after normalisation."""
    volume_axis: str = "Z"
    """The files' axis, "Z" or "T", along which a model of volumes takes their planes."""
    voxel_size: VoxelSize | None = None
    """That of a typical training volume, if they had a calibration."""
    thresholds: Thresholds | None = None
    """What turns the output into objects, once that has been tuned for the model's weights."""

    @classmethod
    def of(cls, data: Batches, head: str | None) -> Encoding:
        inputs, targets = data.preprocessing.inputs, data.preprocessing.targets
        is_colour = targets.kind == "colour" and not targets.classes
        return cls(
            inputs,
            targets,
            head,
            data.has_targets,
            is_colour and (inputs.kind == "grey" or data.dry_run.makes_grey),
            data.dry_run.keeps_units,
            float(np.max(data.preprocessing.noise)),
            data.overridden_axes(),
            data.image_set is None or data.image_set.as_planes,
            _resembles(data, head),
            _least_noise(data, head),
            data.along or "Z",
            data.input_voxel_size,
        )

    @property
    def least_noise_as_read(self) -> np.ndarray:
        return self.least_noise * self.inputs.range.offset_and_width()[1]

    @property
    def suits_each_colour(self) -> bool:
        """Whether a model of grey images keeps what they show, and so may take R, G and B."""
        is_grey = self.inputs.kind == self.targets.kind == "grey"
        return is_grey and self.head is None and (self.resembles or not self.paired)

    @property
    def keeps_channels(self) -> bool:
        """Whether each output channel stands for the input's channel in the same place."""
        is_mask = self.head is not None or self.targets.mask
        return not is_mask and self.targets.names in ((), self.inputs.names)

    @property
    def keeps_values(self) -> bool:
        """Whether inputs and targets had about the same range, as noisy and clean shots do."""
        if not self.paired or self.inputs.seen is None or self.targets.seen is None:
            return True
        ends = np.array([self.inputs.seen, self.targets.seen])
        return bool(np.ptp(ends, axis=0).max() <= np.ptp(ends, axis=1).max() / 2)

    def class_names(self, outputs: int) -> list[str]:
        """Return what users call the class of each of so many probabilities."""
        if self.targets.are_objects:
            return list(maps.CHANNELS)
        if len(names := self.targets.class_names or list(self.targets.names)) == outputs:
            return names
        if self.head == "softmax":
            return list(map(str, range(outputs)))
        return [f"mask {n + 1}" for n in range(outputs)] if outputs > 1 else ["foreground"]

    def to_json(self) -> dict[str, Any]:
        sides = {"inputs": self.inputs, "targets": self.targets}
        fields = {side: _in_use(units, units.to_json()) for side, units in sides.items()}
        fields["thresholds"] = self.thresholds._asdict() if self.thresholds else {}
        return _in_use(self, vars(self) | fields | {"voxel_size": list(self.voxel_size or ())})

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> Encoding:
        inputs, targets = (Units.from_json(fields[side]) for side in ("inputs", "targets"))
        size = VoxelSize(*fields["voxel_size"]) if "voxel_size" in fields else None
        thresholds = Thresholds(**fields["thresholds"]) if "thresholds" in fields else None
        return replace(
            cls(**fields), inputs=inputs, targets=targets, voxel_size=size, thresholds=thresholds
        )

    def decode(self, output: np.ndarray) -> np.ndarray:
        """Turn an output into probabilities, or into the targets' values as read.

        That happens in place, unless the values need doubles.
        """
        probabilities(output, self.head)
        if self.targets.mask:
            return output
        return self.targets.range.undo(output.astype("d") if self.targets.needs_doubles else output)


def _in_use(value: Encoding | Units, fields: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON of a value without those of its later fields that have their defaults."""
    default = type(value)()
    later = list(vars(default))[_ALWAYS_STORED:]
    unused = [name for name in later if getattr(value, name) == getattr(default, name)]
    return {name: stored for name, stored in fields.items() if name not in unused}


def _least_noise(data: Batches, head: str | None) -> float:
    """Return the reach of a model that is taught to leave clean images alone, or else 0."""
    given = data.preprocessing
    is_own_target = not (head or data.has_targets or data.self_supervised or given.transform)
    is_alike = data.x_shape == data.y_shape and given.inputs.range == given.targets.range
    is_alike &= len(data.x_shape) <= 3  # Judged slice by slice, a volume would get stripes.
    is_blind = given.noise_power > 1 and np.min(given.noise) == 0
    return (
        LEAST_NOISE * float(np.max(given.noise)) if is_own_target and is_alike and is_blind else 0
    )


def _resembles(data: Batches, head: str | None) -> bool:
    """Return whether a few grey inputs are bright and dark where their targets are."""
    x, y, preprocessing = data.x_shape, data.y_shape, data.preprocessing
    is_grey = len(x) == len(y) >= 3 and x[-1] == y[-1] == 1 and not preprocessing.targets.mask
    if head is None and is_grey and data.has_targets and not np.remainder(y, x).any():
        with suppress(Exception):  # Data that cannot be read is reported when it is trained on.
            inputs, targets, _ = data.preview_examples(8, None)
            inputs = np.kron(inputs, np.ones(np.floor_divide(y, x), np.float32))
            inputs, targets = (side[~np.isnan(targets)] for side in (inputs, targets))
            if targets.size and inputs.std() and targets.std():
                return bool(np.corrcoef(inputs, targets)[0, 1] > RESEMBLANCE)
    return False
