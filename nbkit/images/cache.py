"""Keeps decoded images within a budget of bytes."""

from __future__ import annotations

import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Generic, TypeVar

import numpy as np

from nbkit.base.threads import shared_lock

DEFAULT_BYTES = 2 * 2**30
T = TypeVar("T")


class Cache:
    """A least-recently-used cache of arrays, for any number of threads.

    An array counts for at least `least` bytes, which limits the number of tiny ones.
    """

    def __init__(self, budget: int = DEFAULT_BYTES, least: int = 0) -> None:
        self.budget, self._least = budget, least
        self.nbytes = 0
        self.hits = 0
        self.misses = 0
        self._arrays: OrderedDict[Hashable, np.ndarray] = OrderedDict()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._arrays

    def clear(self) -> None:
        with shared_lock:
            self._arrays.clear()
            self.nbytes = 0

    def get(self, key: Hashable, make: Callable[[], np.ndarray]) -> np.ndarray:
        with shared_lock:
            if (array := self._arrays.get(key)) is not None:
                self._arrays.move_to_end(key)
                self.hits += 1
                return array
        array = make()
        with shared_lock:
            self.misses += 1
            if key not in self._arrays and array.nbytes <= self.budget:
                self._arrays[key] = array
                self.nbytes += max(array.nbytes, self._least)
                while self.nbytes > self.budget:
                    self.nbytes -= max(self._arrays.popitem(last=False)[1].nbytes, self._least)
        return array


class Latest(Generic[T]):
    """Keeps one large value, until another is asked for or its owner is gone."""

    def __init__(self) -> None:
        self._kept: weakref.WeakKeyDictionary[Any, tuple[Hashable, T]] = weakref.WeakKeyDictionary()

    def get(self, owner: Any, key: Hashable, make: Callable[[], T]) -> T:
        kept = self._kept.get(owner)
        if kept is None or kept[0] != key:
            kept, self._kept = None, weakref.WeakKeyDictionary()  # Frees it before making the next.
            kept = key, make()
            self._kept = weakref.WeakKeyDictionary({owner: kept})
        return kept[1]
