"""Computes the blocks that a file's result still lacks."""

from __future__ import annotations

import hashlib
import itertools
import json
import shutil
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np

from nbkit.images import digests
from nbkit.images.sets.result_records import Provenance
from nbkit.inference import convert, convert_back
from nbkit.inference.blocks import store as stores
from nbkit.inference.blocks import task
from nbkit.inference.blocks.source import Source
from nbkit.inference.blocks.stack import StackBlocks, layouts
from nbkit.inference.blocks.store import BlockStore
from nbkit.inference.executor import Executor
from nbkit.inference.predictor import Predictor
from nbkit.inference.read import InputFile


class FileBlocks:
    """The blocks of all of a file's stacks. Making this reads the statistics of each."""

    def __init__(self, predictor: Predictor, file: InputFile, probabilities: bool) -> None:
        sources = [Source(file, pages) for pages in file.stacks]
        laid_out = [layouts(predictor, file, source) for source in sources]  # It may refuse.
        encoding, warning, count = predictor.model.image_encoding, None, 0
        conversions = convert.FileConversions(encoding, file, predictor.channels)
        self.stacks: list[StackBlocks] = []
        for pages, source, own in zip(file.stacks, sources, laid_out, strict=True):
            conversion, doubt = conversions.of(pages[0])
            options = conversion, source.has_gaps, probabilities
            planned = convert_back.planned(predictor, file, pages, *options)
            self.stacks.append(StackBlocks(source, own, planned, count))
            warning, count = warning or doubt, self.stacks[-1].numbers.stop
        self.count, self.warning = count, convert.joined(file.warning, warning)
        self._origin = file.origin
        self._digest: str | None = None

    @contextmanager
    def store(self, path: Path, target: str, provenance: Provenance) -> Iterator[BlockStore]:
        """Give the store, with the blocks that an earlier call left at `path`.

        Leaving it without an error deletes them. A single block stays in memory.
        """
        if self.count == 1:
            yield BlockStore()
            stores.remove(path)
            return
        plan = json.dumps([stack.plan() for stack in self.stacks])
        plan, self._digest = hashlib.sha256(plan.encode()).hexdigest()[:16], provenance.input
        with stores.opened(path, target, provenance, plan) as store:
            _check_room(self.stacks, 1 - len(store) / self.count, path.parent)
            yield store

    def compute(
        self,
        store: BlockStore,
        executor: Executor,
        folder: Path,
        advance: Callable[[float], object],
    ) -> Iterator[int]:
        """Add the missing blocks to `store`. `advance` is told how many images' worth it has.

        Once all are submitted, this yields the number that are under way, before it waits for them.
        """
        shares = np.fromiter(itertools.chain(*(stack.shares() for stack in self.stacks)), float)
        advance(done := sum(float(shares[n]) for n in range(self.count) if n in store))
        under_way = deque[tuple[int, Callable[[], np.ndarray]]]()

        def collect(leaving: int) -> None:
            nonlocal done
            while len(under_way) > leaving:
                number, result = under_way.popleft()
                store.add(number, result())
                advance(done := done + float(shares[number]))

        for stack in self.stacks:
            with closing(stack.tasks(store, folder)) as tasks:  # type: ignore[type-var]
                for one in tasks:
                    under_way.append((one.number, executor.submit(task.compute, one)))
                    del one  # Or it would stay while the next is read.
                    collect(executor.ahead)
        yield len(under_way)
        collect(0)
        executor.predictor.make_way()
        self._check_input(store)

    def _check_input(self, store: BlockStore) -> None:
        """Raise, and drop the blocks, if they may come from two versions of a file."""
        is_file = self._digest is not None and self._origin.location() is not None
        if is_file and digests.of_origin(self._origin) not in (self._digest, None):
            store.clear()
            raise ValueError("it was changed while it was being read: try again")


def _check_room(stacks: Sequence[StackBlocks], missing: float, folder: Path) -> None:
    """Raise if the disk has no room for the share of blocks that is `missing`, and the result.

    Masks and labels shrink to a small part of their size wherever they are compressed.
    """
    needed = 0.0
    for stack in stacks:
        result, back = stack.planned.result, stack.planned.back
        shrinks = result.is_labels or back.encoding.targets.mask or back.encoding.head is not None
        share = 1 / 20 if shrinks and not result.class_names else 1
        needed += stack.nbytes() * (missing * share + (share if result.source.chunks else 1))
    if needed > (free := shutil.disk_usage(folder).free):
        raise OSError(
            f"the disk has {free / 1e6:,.0f} MB free, and the result and its blocks need about "
            f"{needed / 1e6:,.0f} MB: free some space, or write elsewhere"
        )
