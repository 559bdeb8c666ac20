"""What to tell somebody whose run does not fit in memory."""

from __future__ import annotations

import gc
import math

from nbkit.backend import Device, Plan
from nbkit.batches.loading.prefetcher import ring_size
from nbkit.nn.objective import PhaseBuffers, objective_of
from nbkit.optim.multi import parameters_by_group
from nbkit.run.recipe import Recipe

_TABLE_SHARE = 1.25
"""Room for a back end's own tables and partial sums."""


def needed(recipe: Recipe, device: Device, batch_size: int) -> int:
    """Return about how many bytes training takes, without allocating them."""
    data, plan = recipe.data, Plan()
    fields = [plan.buffer(shape) for shape in data.layout.shapes(batch_size)]
    objective = objective_of(recipe.model, recipe.loss, data, batch_size=batch_size)
    groups = parameters_by_group(recipe.optimizer, recipe.model)
    for group, names in recipe.task.phases.items():
        halted, *values = (plan.buffer((1,)) for _ in range(2 + len(names)))
        phase = PhaseBuffers(group, [plan.buffer((2,))], values, halted, recipe.dtype_on(device))
        trained = recipe.model.all_trained_params() if group is None else groups[group]
        objective.record(plan, phase, [fields], trained)
    states = max(len(optimizer.state_names) for optimizer in recipe.optimizer.mapping.values())
    weights = sum(parameter.value.nbytes for parameter in recipe.model.parameters().values())
    batch = 4 * sum(field.size for field in fields)
    batches = math.prod(ring_size(batch)) + (recipe.accumulate - 1) * batch
    working = plan.working_bytes(device, keep=tuple(fields))
    return int(_TABLE_SHARE * working) + (2 + states + 2 * bool(recipe.ema)) * weights + batches


def out_of_memory(recipe: Recipe, device: Device) -> MemoryError:
    gc.collect()  # What was allocated before the failure.
    size = recipe.data.batch_size
    megabytes = needed(recipe, device, size) / 1e6
    text = (
        f"Training with batch_size={size} needs about {megabytes:,.0f} MB, which does not fit "
        f"in the memory of {device.description}"
    )
    if (memory := device.memory()) is None:
        return MemoryError(f"{text}. Use a smaller batch_size or smaller crops.")
    free = memory[1] - memory[0]
    smaller = (2**power for power in reversed(range((size - 1).bit_length())))
    fitting = next((n for n in smaller if needed(recipe, device, n) <= 0.9 * free), None)
    fix = f"Try batch_size={fitting}." if fitting else "Use smaller crops or a smaller model."
    return MemoryError(f"{text}, where {free / 1e6:,.0f} MB are free. {fix}")
