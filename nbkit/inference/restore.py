"""Takes every file of a source through a model, and writes the results to a folder."""

from __future__ import annotations

import functools
import itertools
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from nbkit.backend import Device, Shape, get_device
from nbkit.base import checks, files, progress
from nbkit.graph.spatial import is_image
from nbkit.images import digests, writing
from nbkit.images.sets.by_file import entries_by_file
from nbkit.images.sets.image_set import ImageSet
from nbkit.images.sets.indexed import Entry
from nbkit.images.sets.result_records import Provenance
from nbkit.images.sets.skipping import describe, faults, list_skipped
from nbkit.images.units.units import Units
from nbkit.inference import convert, convert_back, read, table, write
from nbkit.inference.blocks import store
from nbkit.inference.blocks.file import FileBlocks
from nbkit.inference.executor import Executor, ExecutorLostError
from nbkit.inference.object_table import ObjectTable
from nbkit.inference.objects import StackObjects
from nbkit.inference.predictor import new_predictor
from nbkit.nn.layer import Layer

Advance = Callable[[float, int], object]
"""Is told the number of images that are done, with the share of one that is begun, and
 the number of all."""
Draw = Callable[[Sequence[writing.ResultStack], Units], bytes]
"""Gives a coloured preview of a file's label images, as a PNG."""


_BAR: Any = {
    "delay": 1,
    "bar_format": "{l_bar}{bar}| {n:.8g}/{total} images [{elapsed}<{remaining}]",
}
_PASS_SHARE = 0.1
"""Of the progress, the watershed and the measuring of objects have this much each."""


@dataclass(frozen=True, repr=False)
class Restored:
    """File names. `skipped` were up to date, and `failed` has the reason for each input.

    `resized` has, for each result of another size than its input, the height and width of both.
    """

    written: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    failed: dict[str, str] = field(default_factory=dict)
    resized: dict[str, tuple[Shape, Shape]] = field(default_factory=dict)

    def __repr__(self) -> str:
        done = f"{len(self.written)} written, {len(self.skipped)} done before"
        return f"<Restored: {done}, {len(self.failed)} failed>"


def restore(
    model: Layer,
    source: Any,
    out: files.PathLike,
    device: str | Device,
    axes: str | None,
    advance: Advance | None = None,
    home: Path | None = None,
    probabilities: bool = False,
    workers: Callable[[], Executor] | None = None,
    draw: Draw | None = None,
) -> Restored:
    """Write a result to `out` for each file of `source`, or for a classifier one table of them all.

    Results that are up to date are skipped, and a file that fails does not stop the others. With
    `advance` there is no progress bar. `home` is a folder above `out` that takes the records.
    `workers` makes the executor that computes in the place of `device`. With `draw`, label images
    get previews.
    """
    shape, encoding = model.sample_shape(), model.image_encoding
    is_classifier = bool(encoding.targets.labels and encoding.head)
    if not is_classifier and not (is_image(shape) and len(model.output_shape(shape)) == len(shape)):
        raise ValueError(
            "restore needs a model from images to images, or from volumes to volumes. Use predict "
            "on each array."
        )
    if checks.flag("restore: probabilities", probabilities) and encoding.head is None:
        raise ValueError(
            "restore: probabilities=True needs a model that gives classes or masks, as one does "
            "that was trained with a cross-entropy. This model gives values: leave it out."
        )
    out = files.as_path("out", out)
    out, table_name = table.place(out) if is_classifier else (out, None)
    folder, images = write.ResultFolder(out, home), read.index(source, axes, shape, encoding)
    inputs = entries_by_file(images)
    inputs = inputs if is_classifier else folder.without_results(inputs)
    total, chosen = sum(map(len, inputs.values())), get_device("cpu" if workers else device)
    with (
        chosen.active(),
        workers() if workers else Executor(new_predictor(model, chosen)) as executor,
        progress.bar(total, disable=bool(advance), **_BAR) as bar,
    ):
        tell = advance or (lambda done, _: bar.update(round(done, 3) - bar.n))
        given = executor, write.identify(model), images, inputs, folder, draw
        job = _Job(*given, lambda done: tell(min(round(done, 6), total), total))
        job.write_table(table_name) if table_name else job.write_images(probabilities)
        bar.update(total - bar.n)
    job.warn()
    return job.report


class _Job:
    """One call of `restore`. `inputs` has the images of each file, under its name."""

    def __init__(
        self,
        executor: Executor,
        identity: tuple[str, list[float]],
        images: ImageSet,
        inputs: dict[str, list[Entry]],
        folder: write.ResultFolder,
        draw: Draw | None,
        advance: Callable[[float], object],
    ) -> None:
        self._executor, self._predictor = executor, executor.predictor
        self._encoding = self._predictor.model.image_encoding
        self._images, self._inputs, self._folder = images, inputs, folder
        self._identity, self._draw = identity, draw
        self._tell, self._total, self._done = advance, 0.0, dict[str, float]()
        self._warnings: dict[str, str] = {}
        self.report = Restored(failed=faults(images.skipped))

    def write_images(self, probabilities: bool) -> None:
        hashes = digests.of_origins([entries[0].origin for entries in self._inputs.values()])
        # The files that wait for blocks while later ones are read, and for how many.
        begun = deque[tuple[Generator[int, None, None], int]]()
        try:
            for name, digest in zip(self._inputs, hashes, strict=True):
                steps = self._restoring(name, digest, probabilities)
                begun.append((steps, max(next(steps, 0), 1)))
                while sum(count for _, count in begun) > self._executor.ahead:
                    next(begun.popleft()[0], None)
            while begun:
                next(begun.popleft()[0], None)
        finally:
            for steps, _ in begun:
                steps.close()
        store.remove_orphans(self._folder.path)
        for target, name in self._folder.lost().items():
            self.report.written.remove(target)
            self.report.failed[name] = write.ANOTHER_RESTORE.format(target)

    def _restoring(
        self, name: str, digest: str | None, probabilities: bool
    ) -> Generator[int, None, None]:
        """Restore a file, with at most one pause, at which its blocks are under way."""
        with self._working_on(name):
            yield from self._write_result(name, digest, probabilities)

    def _write_result(self, name: str, digest: str | None, probabilities: bool) -> Iterator[int]:
        file, folder = self._read(name), self._folder
        outline = self._outline(file, probabilities)
        target = folder.name_for(name, outline, self._inputs)
        provenance = folder.provenance(self._identity, file, digest, probabilities)
        has_table = self._encoding.targets.are_objects and not probabilities
        targets = [target, folder.name_beside(target, write.TABLE)] if has_table else [target]
        work = store.path_for(folder.path, name)
        if sum(folder.is_done(each, provenance) for each in targets) == len(targets):
            self.report.skipped.extend(targets)
            self._note_size(target, outline[0])
            store.remove(work)
            return
        blocks = FileBlocks(self._predictor, file, probabilities)
        share = 1 - 2 * _PASS_SHARE * has_table
        with blocks.store(work, target, provenance) as kept:
            yield from blocks.compute(
                kept, self._executor, folder.path, lambda n: self._advance(name, share * n)
            )
            warning = blocks.warning
            if has_table:
                found = self._write_objects(name, file, blocks, kept, targets, provenance)
                warning = convert.joined(warning, found)
            else:
                results = [s.result(functools.partial(s.output, kept)) for s in blocks.stacks]
                self._write_images(target, results, provenance)
        if warning:
            self._warnings[name] = warning

    def _write_objects(
        self,
        name: str,
        file: read.InputFile,
        blocks: FileBlocks,
        kept: store.BlockStore,
        targets: list[str],
        provenance: Provenance,
    ) -> str | None:
        """Write a file's label images and their table. Return any warning about the table."""
        (labels_name, table_name), folder = targets, self._folder.path

        def on_block(images: float) -> None:
            self._advance(name, self._done[name] + _PASS_SHARE * images)

        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as spool:
            basins = store.FileStore(spool, provenance, "")
            found = [StackObjects(stack, kept, basins, on_block) for stack in blocks.stacks]
            rows, results = ObjectTable(file, found, folder, on_block), [f.result() for f in found]

            def fill(out: Any) -> None:  # Neither gets its name until both are complete.
                rows.write(out)
                self._write_images(labels_name, results, provenance)

            self._write(table_name, write.into_file(fill), provenance)
        return rows.warning

    def _write_images(
        self, target: str, results: list[writing.ResultStack], provenance: Provenance
    ) -> None:
        preview, targets = None, self._encoding.targets
        if self._draw and results[0].is_labels and not targets.in_colour:
            preview = self._draw(results, targets)
        self._write(target, lambda out: writing.write(out, target, results), provenance, preview)
        self._note_size(target, results[0])

    def _note_size(self, target: str, result: writing.ResultStack) -> None:
        if not result.same_size:
            before = result.source.height, result.source.width
            self.report.resized[target] = before, (result.height, result.width)

    def _write(
        self, target: str, fill: write.Fill, provenance: Provenance, preview: bytes | None = None
    ) -> None:
        self._folder.write(target, fill, provenance, preview)
        self.report.written.append(target)

    def _read(self, name: str) -> read.InputFile:
        sample = self._predictor.model.built_input_shape()
        return read.InputFile(name, self._images, self._inputs[name], sample, self._encoding)

    def _outline(self, file: read.InputFile, probabilities: bool) -> list[writing.ResultStack]:
        """Return a file's results as far as its header tells, which is enough to name them."""
        conversions = convert.FileConversions(self._encoding, file, self._predictor.channels)
        results = []
        for pages in file.stacks:
            options = conversions.of(pages[0], header_only=True)[0], lambda: False, probabilities
            results.append(convert_back.planned(self._predictor, file, pages, *options).result)
        return results

    def write_table(self, target: str) -> None:
        """Write a classifier's results as one table, with a row for each image that it can take."""
        provenance = table.provenance(self._identity, self._images, self._folder)
        if self._folder.is_done(target, provenance):
            self.report.skipped.append(target)
            return
        rows, waiting, unread = list[table.Row](), list[table.Row](), len(self.report.failed)
        under_way = deque[Callable[[], list[table.Row]]]()
        for name, entries in self._inputs.items():
            with self._working_on(name):
                warn = functools.partial(self._warnings.setdefault, name)
                waiting += list(table.inputs(self._predictor, self._read(name), entries, warn))
            if len(waiting) >= table.BATCH:
                under_way.append(self._executor.submit(table.classified, waiting))
                waiting = []
            while len(under_way) > self._executor.ahead:
                rows += under_way.popleft()()
        under_way.append(self._executor.submit(table.classified, waiting))
        rows += (row for result in under_way for row in result())
        wrong = {name for name, shares in rows if not np.isfinite(shares).all()}
        self.report.failed.update(dict.fromkeys(sorted(wrong), "the model's output is not finite"))
        rows = [row for row in rows if row[0] not in wrong]
        if len(self.report.failed) > unread:
            provenance = provenance._replace(input=None)  # So that it is tried again.
        if rows:
            classes = self._encoding.targets.labels
            fill = write.into_file(lambda file: table.write(file, classes, rows))
            self._write(target, fill, provenance)

    def _advance(self, name: str, done: float) -> None:
        """Tell the progress, given how many images' worth of one file is done."""
        self._total += done - self._done.get(name, 0)
        self._done[name] = done
        self._tell(self._total)

    @contextmanager
    def _working_on(self, name: str) -> Iterator[None]:
        """Count a file's images as done afterwards, and report any error as that file's failure."""
        self._advance(name, 0)
        try:
            yield
        except ExecutorLostError:
            raise
        except Exception as error:  # Decoders raise all kinds of errors on damaged files.
            self.report.failed[name] = describe(error)
        self._total += len(self._inputs[name]) - self._done.pop(name)

    def warn(self) -> None:
        for name, warning in itertools.islice(self._warnings.items(), 3):
            checks.warn(f"{name} {warning}")
        if others := list(self._warnings)[3:]:
            checks.warn(f"Such warnings also hold for {len(others)} more, from {others[0]} on.")
        if failed := self.report.failed:
            checks.warn(f"Could not restore {list_skipped(failed)}. `.failed` lists them all.")
