"""Picks the engine that suits a recipe."""

from __future__ import annotations

from nbkit.backend import Device
from nbkit.run.engine.engine import Engine
from nbkit.run.engine.native import NativeEngine
from nbkit.run.engine.parallel.native import NativeLeader, NativeRank
from nbkit.run.engine.parallel.process_group import ProcessGroup
from nbkit.run.engine.parallel.ranks import Rank
from nbkit.run.recipe import Recipe


def new_engine(recipe: Recipe, device: Device) -> Engine:
    """Return an engine that computes whole batches on a device, which must be active."""
    if recipe.has_graph:
        return NativeEngine(recipe, device)
    from nbkit.run.engine.pytorch import TorchEngine

    return TorchEngine(recipe, device)


def new_rank(recipe: Recipe, device: Device, ranks: ProcessGroup) -> Rank:
    """Return an engine that computes one rank's rows of each batch. That of rank 0 leads."""
    if recipe.has_graph:
        return (NativeRank if ranks.rank else NativeLeader)(recipe, device, ranks)
    from nbkit.run.engine.parallel.pytorch import TorchLeader, TorchRank

    return (TorchRank if ranks.rank else TorchLeader)(recipe, device, ranks)
