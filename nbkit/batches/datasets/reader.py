"""Reads a `Dataset`'s samples in other processes, with every random generator seeded for each.

Transforms draw from generators that belong to the whole process, so threads could not keep their
numbers apart. The processes are started afresh, as forking a process that trains is not safe.
"""

from __future__ import annotations

import functools
import gc
import io
import itertools
import math
import mmap
import operator
import os
import pickle
import random
import reprlib
import signal
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from multiprocessing import reduction
from types import FunctionType, ModuleType
from typing import IO, Any, NamedTuple

import cloudpickle
import loky
import numpy as np
import torch

from nbkit.base import checks, code, files, pickling
from nbkit.batches.datasets.memory_maps import MappedFiles
from nbkit.batches.datasets.samples import as_arrays

IDLE_SECONDS = 120
"""After this long with nothing to read, a process ends. The next batch starts another."""
LARGE = 2**16
"""Bytes. A smaller array is simply pickled."""

SeededIndex = tuple[int, int]
"""A sample's index, and the seed of its random numbers."""
Sample = Any
"""An array, or tuples and dicts of arrays."""
BatchRequest = tuple[tuple[SeededIndex, ...], int]
"""The samples of a batch, and the seed of its `collate_fn`'s random numbers."""

_GENERATORS = np.random.Generator, np.random.RandomState, random.Random, torch.Generator
_DEFAULTS = torch.default_generator, np.random.mtrand._rand, sys.modules["random"]._inst
_reading_here = threading.Lock()


def _seed(generator: Any, seed: int) -> None:
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(seed % 2**32)


class _Source(NamedTuple):
    """A dataset, and any function that makes batches of its samples."""

    dataset: Any
    collate: Callable[[list[Any]], Any] | None = None

    def item(self, index: int) -> Any:
        try:
            return self.dataset[index]
        except Exception as error:
            name = type(self.dataset).__name__
            raise RuntimeError(f"{name}[{index}] raised {type(error).__name__}: {error}") from error

    def sample(self, index: int) -> Sample:
        return as_arrays(self.item(index), f"{type(self.dataset).__name__}[{index}]")

    def read(
        self, seed: Callable[[int], None], requests: Sequence[SeededIndex], batch_seed: int | None
    ) -> Any:
        """Return a list of samples or, given a `batch_seed`, the batch that is made of them."""
        items = []
        for index, own_seed in requests:
            seed(own_seed)
            items.append(self.sample(index) if batch_seed is None else self.item(index))
        if batch_seed is None or self.collate is None:
            return items
        seed(batch_seed)
        name = code.name_of(self.collate)
        try:
            batch = self.collate(items)
        except Exception as error:
            raise RuntimeError(
                f"The collate_fn {name} raised {type(error).__name__} for the samples "
                f"{reprlib.repr([index for index, _ in requests])}: {error}"
            ) from error
        return as_arrays(batch, f"{name}(samples)")


def _seed_all(own: Sequence[Any], shared: Iterable[Any], seed: int) -> None:
    """Give the `own` generators a seed each, and other `shared` ones that of their kind."""
    seeds = np.random.SeedSequence(seed).generate_state(len(own) + 4, np.uint64).tolist()
    for generator in shared:
        kind = next(i for i, kind in enumerate(_GENERATORS) if isinstance(generator, kind))
        _seed(generator, seeds[kind])
    for generator, each in zip(own, seeds[4:], strict=True):
        _seed(generator, each)


class _DatasetPickler(cloudpickle.Pickler):
    """Notes the generators that it meets, and leaves tensors' values to the buffer callback.

    An array that is mapped from a file is pickled as its place in that file.
    """

    def __init__(self, file: io.BytesIO, on_buffer: Callable[[pickle.PickleBuffer], Any]) -> None:
        super().__init__(file, protocol=5, buffer_callback=on_buffer)
        self.generators: list[Any] = []
        self._mapped = MappedFiles()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _GENERATORS):
            self.generators.append(value)
        elif type(value) in (np.ndarray, np.memmap) and value.nbytes > LARGE:
            if (reduced := self._mapped.reduced(value)) is not None:
                return reduced
        elif type(value) is torch.Tensor and value.nbytes > LARGE and not value.requires_grad:
            array = value.cpu().numpy()
            is_mapped = self._mapped.reduced(array) is not None
            return torch.from_numpy, (array if is_mapped else np.ascontiguousarray(array),)
        return pickling.reduced_for_torch(value) or super().reducer_override(value)


class _StoredDataset:
    """A dataset in a temporary file, whose large arrays all processes map, and so share.

    The file has no name, so the system frees it however its processes end. A process that is being
    started gets this object as a descriptor of that file.
    """

    def __init__(self, dataset: Any) -> None:
        self._file = file = tempfile.TemporaryFile(prefix="nbkit-")  # noqa: SIM115
        weakref.finalize(self, _discard, file)
        spans, text = list[slice](), io.BytesIO()

        def write(buffer: pickle.PickleBuffer) -> None:
            file.write(bytes(64 - file.tell() % 64))
            spans.append(slice(file.tell(), file.tell() + file.write(buffer.raw())))

        pickler = _DatasetPickler(text, write)
        pickler.dump(dataset)
        pickler.dump(list(pickler.generators))
        start = file.tell()
        file.write(pickle.dumps((spans, text.getvalue())) + start.to_bytes(8, "little"))
        file.flush()

    def __reduce__(self) -> tuple[Any, ...]:
        if sys.platform == "win32":
            return os.open, (self._file.name, os.O_RDONLY | os.O_BINARY | os.O_TEMPORARY)
        return operator.methodcaller("detach"), (reduction.DupFd(self._file.fileno()),)


def _discard(file: IO[bytes]) -> None:
    with suppress(OSError):  # On a full disk, closing fails to write what is left.
        file.close()


_stored: list[int] = []
"""In a reading process: the descriptor of the `_StoredDataset`."""
_loaded: list[Any] = []
"""In a reading process: the `_Source`, the generators that have an order, and all there are."""


def _start_process(folder: str, parent: int, stored: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Jupyter interrupts the whole process group.
    if sys.platform != "win32":  # There, a process keeps its parent's number.
        threading.Thread(target=end_with_parent, daemon=True).start()
    # loky would take 300 MB of mapped arrays or of caches for a leak, and restart the process.
    loky.process_executor._MAX_MEMORY_LEAK_SIZE = math.inf
    os.chdir(folder)
    _stored.append(stored)


def _generators_of_own_modules() -> list[Any]:
    """Return those that the user's imported files hold, in an order that all processes share."""
    modules = [m for _, m in sorted(sys.modules.items()) if isinstance(m, ModuleType)]
    imported = (m for m in modules if os.path.isabs(vars(m).get("__file__") or ""))
    own = [module for module in imported if not code.is_installed(module)]
    names = {module.__name__ for module in own}
    queue = [value for m in own for name, value in vars(m).items() if not name.startswith("__")]
    found, seen = [], {*map(id, modules), *(id(vars(module)) for module in modules)}
    for item in queue:
        is_foreign = issubclass(type(item), type | FunctionType) and item.__module__ not in names
        if id(item) not in seen and not is_foreign:
            seen.add(id(item))
            found += [item] * issubclass(type(item), _GENERATORS)
            queue += gc.get_referents(item)
    return found


class _LoadingError(Exception):
    pass


def _read_there(requests: Sequence[SeededIndex], batch_seed: int | None = None) -> Any:
    if not _loaded:
        file = memoryview(mmap.mmap(_stored[0], 0, access=mmap.ACCESS_COPY))
        spans, text = pickle.loads(file[int.from_bytes(file[-8:], "little") : -8])
        unpickler = pickle.Unpickler(io.BytesIO(text), buffers=[file[span] for span in spans])
        try:
            source, own = unpickler.load(), unpickler.load()
        except Exception as error:
            raise _LoadingError(f"{type(error).__name__}: {error}") from error
        others = [item for item in gc.get_objects() if issubclass(type(item), _GENERATORS[:3])]
        _loaded.extend([source, [*_DEFAULTS, *own, *_generators_of_own_modules()], others])
    return _loaded[0].read(functools.partial(_seed_all, *_loaded[1:]), requests, batch_seed)


def _only_indexes(dataset: Any) -> bool:
    """Return whether a dataset only picks rows of tensors, which needs no other process."""
    data = torch.utils.data
    if type(dataset) is data.Subset:
        return _only_indexes(dataset.dataset)
    if type(dataset) is data.ConcatDataset:
        return all(map(_only_indexes, dataset.datasets))
    return type(dataset) in (data.TensorDataset, list, torch.Tensor, np.ndarray)


class DatasetReader:
    """Reads a dataset as it is now. Any thread may call its methods."""

    def __init__(self, dataset: Any, collate: Any = None) -> None:
        self._source, self._name = _Source(dataset, collate), type(dataset).__name__
        self._lock, self._folder = threading.Lock(), os.getcwd()
        self._ahead: dict[BatchRequest, Future[Any]] = {}
        self._pool: Any = None
        self._size = 0
        self._stored: _StoredDataset | None = None
        self._only_indexes = collate is None and _only_indexes(dataset)
        if self._only_indexes:
            return
        try:
            self._stored = _StoredDataset(self._source)
            self._read_there([], 1)
        except (_LoadingError, TypeError, pickle.PicklingError, AssertionError) as error:
            self._stay_here(str(error), "Open files inside __getitem__, and not in __init__")
        except OSError as error:
            if not files.is_disk_full(error):
                raise
            self._stay_here(files.reason(error), f"Free some space in {tempfile.gettempdir()}")

    def _stay_here(self, why: str, fix: str) -> None:
        self._stored = self._pool = None
        checks.warn(
            f"{self._name} cannot go to other processes ({why}), so it is read "
            "by one thread, and its random transforms repeat only if nothing else draws "
            f"numbers meanwhile. {fix}."
        )

    @property
    def is_parallel(self) -> bool:
        return self._stored is not None

    def read(self, requests: Sequence[SeededIndex], workers: int) -> list[Sample]:
        if self._only_indexes:
            return [self._source.sample(index) for index, _ in requests]
        if self._stored is None:
            return self._read_here(requests, None)
        with self._naming_a_crash(requests):
            return self._read_there(requests, workers)

    def read_batch(self, request: BatchRequest, workers: int, ahead: Sequence[BatchRequest]) -> Any:
        """Return a collated batch. One process makes it, while others begin those `ahead`."""
        if self._stored is None:
            return self._read_here(*request)
        with self._naming_a_crash(request[0]):
            with self._lock:
                future = self._ahead.pop(request, None) or self._submit(workers, *request)
                for later in ahead:
                    self._ahead[later] = self._ahead.get(later) or self._submit(workers, *later)
                for stale in list(self._ahead)[: -2 * workers]:
                    del self._ahead[stale]
            return future.result()

    @contextmanager
    def _naming_a_crash(self, requests: Sequence[SeededIndex]) -> Iterator[None]:
        try:
            yield
        except BrokenProcessPool as error:
            self._size, self._ahead = 0, {}
            raise RuntimeError(
                f"A process ended while it read {self._name} at one of the "
                f"indices {[index for index, _ in requests]}. It crashed, or ran out of memory."
            ) from error

    def _submit(self, workers: int, *arguments: Any) -> Future[Any]:
        if self._size < workers:
            self._pool = loky.ProcessPoolExecutor(
                workers,
                timeout=IDLE_SECONDS,
                initializer=_start_process,
                initargs=(self._folder, os.getpid(), self._stored),
                env={f"{name}_NUM_THREADS": "1" for name in ("OMP", "MKL", "OPENBLAS")},
            )
            self._size = workers
        return self._pool.submit(_read_there, *arguments)

    def _read_there(self, requests: Sequence[SeededIndex], workers: int) -> list[Sample]:
        parts = max(min(workers, len(requests)), 1)
        edges = itertools.pairwise(len(requests) * part // parts for part in range(parts + 1))
        with self._lock:
            futures = [self._submit(workers, requests[start:stop]) for start, stop in edges]
        return [sample for future in futures for sample in future.result()]

    def _read_here(self, requests: Sequence[SeededIndex], batch_seed: int | None) -> Any:
        with _reading_here, torch.random.fork_rng([]):
            before = np.random.get_state(), random.getstate()
            try:
                seed = functools.partial(_seed_all, _DEFAULTS, ())
                return self._source.read(seed, requests, batch_seed)
            finally:
                np.random.set_state(before[0])
                random.setstate(before[1])
