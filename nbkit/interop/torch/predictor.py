"""Runs a PyTorch module forwards. With no graph to read, it finds sizes and tiles by trying."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from fractions import Fraction
from operator import mul
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from nbkit.backend import Shape
from nbkit.base.threads import cached_property
from nbkit.batches.layout import BatchLayout
from nbkit.graph.receptive_field import EVERYWHERE, Fields, ReceptiveField
from nbkit.graph.sizes import MULTIPLES, least_steps
from nbkit.graph.spatial import is_image
from nbkit.inference.predictor import Predictor, Resident, Scored
from nbkit.inference.tiles.tiled_model import SMALL_IMAGE
from nbkit.interop.torch.losses import WeightedMeans
from nbkit.interop.torch.peak_memory import PeakMemory
from nbkit.interop.torch.runner import Runner, has_statistics
from nbkit.interop.torch.step import TorchStep
from nbkit.nn.layer import Layer
from nbkit.nn.losses import Loss
from nbkit.nn.losses.training_step import TrainingStep
from nbkit.nn.objective import LossWeights

CORE = 6 * MULTIPLES[-1]
"""The side of a tile without its overlap. Images of up to four such tiles are taken whole, if
they fit into a tile's memory."""
_RECTIFIERS = {"relu", "relu_", "leaky_relu", "leaky_relu_"}


class TorchPredictor(Predictor):
    """`probed` keeps what has been found by trying, for all copies of the model."""

    def __init__(self, model: Layer, runner: Runner, rank: int, probed: dict[Any, Any]) -> None:
        self.model, self._runner, self._rank, self._probed = model, runner, rank, probed
        self._device = runner.gpu
        self._steps: dict[Loss, TorchStep] = {}

    def _array(self, output: Any) -> np.ndarray:
        values = self._runner.channels_last(output, self._rank).detach()
        return np.array(values.cpu().numpy(), order="C")

    def forward(self, batch: np.ndarray) -> np.ndarray:
        runner = self._runner
        return runner.evaluate(lambda: self._array(runner(runner.tensor(batch))))

    def scored(
        self,
        loss: Loss,
        layout: BatchLayout,
        arrays: Sequence[np.ndarray],
        weights: LossWeights = (),
        seed: int = 0,
    ) -> Scored:
        runner = self._runner
        if loss not in self._steps:
            self._steps = {loss: TorchStep(loss, layout, runner, self.model.image_encoding.head)}
        step, given = self._steps[loss], dict(weights)

        def of_phases() -> Scored:
            fields, total, terms = list(map(runner.tensor, arrays)), 0.0, dict[str, float]()
            for group in loss.phase_groups():
                value = step(group, fields, given)
                named = ({} if group is None else {group: value.total}) | value.terms
                terms |= {name: term.item() for name, term in named.items()}
                total += value.total.item()
            output = self._array(step.output(fields)) if runner.habits.has_output else None
            return Scored(output, total, terms=terms)

        def of_loss() -> Scored:
            output, sums = step.output(list(map(runner.tensor, arrays))), list[float]()

            def total() -> float:
                return step.of_output(output, runner.tensor(arrays[-1]), given).total.item()

            def left_out(cross_entropy: Any, given: dict[str, Any]) -> torch.Tensor:
                classes = given["target"].long()
                sums.append(given["weight"][classes[classes != given["ignore_index"]]].sum().item())
                return given["input"].new_zeros(())

            loss, rest = total(), 0.0
            if runner.habits.weighs_classes:
                with WeightedMeans(left_out):
                    rest = total()
            return Scored(self._array(output), loss, next(iter(sums), None), rest)

        return runner.evaluate(of_phases if isinstance(loss, TrainingStep) else of_loss, seed)

    def samples(self, batch: Any) -> np.ndarray:
        values, is_sample = self.as_batch(batch)
        return self.forward(values)[0] if is_sample else self.forward(values)

    def through(self, method: str, batch: np.ndarray) -> np.ndarray:
        def compute() -> np.ndarray:
            x = self._runner.tensor(batch).movedim(-1, 1).contiguous()
            return self._array(getattr(self._runner.module, method)(x))

        return self._runner.evaluate(compute)

    def resident(self, batch: np.ndarray) -> Resident:
        return lambda: self.forward(batch).copy

    def dead_shares(self, batch: np.ndarray) -> dict[str, float]:
        """Return, for each layer that feeds a ReLU, the share of its channels that stay at zero."""
        module, shares, last = self._runner.module, dict[str, float](), list[tuple[str, int]]()

        def note(path: str, layer: Any, inputs: Any, output: Any) -> None:
            last[:] = [(path, 1 if layer.weight.ndim > 2 else output.ndim - 1)]

        def compute() -> None:  # Running statistics take many steps to settle.
            for norm in norms:
                norm.training = True
            with Watching():
                self._runner(self._runner.tensor(batch))

        class Watching(TorchFunctionMode):
            def __torch_function__(
                self, f: Any, types: Any, args: Any = (), kwargs: Any = None
            ) -> Any:
                if getattr(f, "__name__", "") in _RECTIFIERS and last and args:
                    path, axis = last.pop()
                    peaks = args[0].movedim(min(axis, args[0].ndim - 1), 0).flatten(1).amax(1)
                    shares.setdefault(path, float((peaks <= 0).float().mean()))
                return f(*args, **(kwargs or {}))

        norms = [m for m in module.modules() if has_statistics(m) and m.training and len(batch) > 1]
        hooks = [
            layer.register_forward_hook(functools.partial(note, path))
            for path, layer in module.named_modules()
            if isinstance(layer, torch.nn.Linear | torch.nn.modules.conv._ConvNd)
        ]
        try:
            self._runner.evaluate(compute)
        finally:
            for hook in hooks:
                hook.remove()
        return shares

    def _remembered(self, key: Any, find: Callable[[], Any]) -> Any:
        return self._probed[key] if key in self._probed else self._probed.setdefault(key, find())

    def _tried(self, shape: Shape) -> Shape:
        return self._remembered(shape, lambda: self.forward(np.zeros((1, *shape), "f")).shape[1:])

    def _result_shape(self, shape: Shape) -> Shape:
        own = self.model.built_input_shape()
        if (field := self.field) is None or len(shape) != len(own) or shape[-1] != own[-1]:
            return self._tried(shape)
        sides = (int(side * each.scale) for side, each in zip(shape, field, strict=False))
        return *sides, self._tried(own)[-1]

    def _bytes_for(self, shape: Shape) -> int:
        """Extrapolate from two small images. Attention grows with the square of the pixels."""

        def peak(side: int) -> int:
            with PeakMemory() as memory:
                self.forward(np.zeros((1, *[side] * rank, shape[-1]), "f"))
            return memory.peak

        if self.field is None or shape[-1] != self.channels:
            return 4 * math.prod(shape)
        side, rank = math.lcm(*(field.multiple for field in self.field), 32), len(self.field)
        try:
            small, large = self._remembered("peaks", lambda: (peak(side), peak(2 * side)))
        except Exception:  # Models refuse a size with all kinds of errors.
            return super()._bytes_for(shape)
        growth, count = 2**rank, math.prod(shape[:-1]) / side**rank
        squared = max(large - growth * small, 0) / (growth**2 - growth)
        inside = (large / growth - growth * squared) * count + squared * count**2
        return int(inside) + super()._bytes_for(shape)

    @cached_property
    def field(self) -> Fields | None:
        return self._remembered("field", self._find_field)

    def _find_field(self) -> Fields | None:
        shape = self.model.built_input_shape()
        if not is_image(shape) or len(result := self._tried(shape)) != len(shape):
            return None
        scales = list(map(Fraction, result[:-1], shape[:-1]))

        def fits(multiples: Sequence[int]) -> bool:
            # Odd multiples, which a model that needs a larger one cannot take.
            sides = [(-(-shape[i] // m) + 2 * i + 1 | 1) * m for i, m in enumerate(multiples)]
            try:
                return self._tried((*sides, shape[-1]))[:-1] == tuple(map(mul, sides, scales))
            except Exception:  # Models refuse a size with all kinds of errors.
                return False

        if (common := next((m for m in MULTIPLES if fits([m] * len(scales))), None)) is None:
            return None
        found = least_steps(len(scales), common, fits)
        return tuple(map(ReceptiveField, scales, found, [EVERYWHERE] * len(found)))

    def _core(self, outputs: int) -> int:
        return CORE

    def local_fields(self, shape: Shape) -> Fields | None:
        if (pixels := math.prod(shape[:-1])) <= SMALL_IMAGE:
            return None
        if pixels <= 4 * CORE**2 and self._bytes_for(shape) <= self.tile_bytes:
            return None
        return self._measured_fields

    @cached_property
    def _measured_fields(self) -> Fields | None:
        """The fields with their halos, and the least shifts that only shift the output."""
        fields = []
        for axis, field in enumerate(self.field or ()):
            try:
                if self._halo(axis, MULTIPLES[-1]) is None:
                    return None
                units = (unit for unit in MULTIPLES if unit >= field.multiple)
                found = ((unit, self._halo(axis, unit)) for unit in units)
                fields += [next(replace(field, multiple=u, halo=h) for u, h in found if h)]
            except Exception:  # Models refuse a size with all kinds of errors.
                return None
        return tuple(fields)

    def _halo(self, axis: int, unit: int) -> Fraction | None:
        """Return how far a pixel looks along an axis, from how far NaN spreads into a strip.

        The NaN shifts the strip by an odd multiple of `unit`. What is left must equal the result
        for the strip alone, or else tiles would show.
        """
        fields, built = self.field or (), self.model.built_input_shape()
        multiples = [field.multiple for field in fields]
        sides = [
            -(-min(n, max(2 * m, 16)) // m) * m for n, m in zip(built, multiples, strict=False)
        ]
        sides[axis], scale, shift = CORE, fields[axis].scale, unit * (64 // unit | 1)
        inside = np.random.default_rng(0).random((*sides, self.channels), np.float32)
        widths = [(shift, shift) if each == axis else (0, 0) for each in range(inside.ndim)]
        alone, among = (
            np.moveaxis(self.forward(strip[None])[0], axis, 0)
            for strip in (inside, np.pad(inside, widths, constant_values=np.nan))
        )
        among = among[int(shift * scale) :][: len(alone)]
        is_same = np.isclose(among, alone, 0, 1e-5 * np.ptp(alone)).reshape(len(alone), -1)
        (places,) = np.nonzero(~is_same.all(axis=1))
        halo = (int(np.minimum(places, len(alone) - 1 - places).max(initial=0)) + 1) / scale
        return halo if 3 * halo < CORE else None
