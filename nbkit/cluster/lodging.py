"""One stay of a run on its workers."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

from nbkit.cluster.berth import Berth
from nbkit.cluster.messages import Booking, Hardware
from nbkit.run.callbacks import Callback
from nbkit.run.recipe import Recipe


class Lodging:
    """The first berth has the loop. The workers forget the run once this object is dropped."""

    def __init__(self, key: str, berths: Sequence[Berth], recipe: Recipe) -> None:
        self.key, self.berths = key, berths
        self.known = {"recipe": recipe}
        self.ended = False
        self._finalizers = [weakref.finalize(self, berth.forget, key) for berth in berths]
        for finalizer in self._finalizers:
            finalizer.atexit = False

    @classmethod
    def new(
        cls,
        booking: Booking,
        berths: Sequence[Berth],
        recipe: Recipe,
        callbacks: tuple[Callback, ...],
    ) -> tuple[Lodging, list[Hardware]]:
        """At step 0, with what each rank runs on."""
        lodging, ranks = cls(booking.key, berths, recipe), list[Hardware]()
        try:
            for rank, berth in reversed(list(enumerate(berths))):
                given = booking, rank, recipe, () if rank else callbacks, ranks
                ranks.insert(0, berth.ask("session", "lodge", *given, scope=booking.key))
        except BaseException:
            lodging.end()
            raise
        return lodging, ranks

    @property
    def is_lost(self) -> bool:
        return self.ended or any(berth.is_lost for berth in self.berths)

    @property
    def is_doubtful(self) -> bool:
        """Whether a request might have to wait for a worker to be given up."""
        return self.is_lost or any(berth.member.missed > 0 for berth in self.berths)

    def ask(self, method: str, *arguments: Any) -> Any:
        leader = self.berths[0]
        return leader.ask(
            self.key,
            method,
            *arguments,
            known=self.known,
            scope=self.key,
            unless=lambda: self.is_lost,
        )

    def leave(self) -> None:
        """The run goes on there."""
        self.ended = True
        for finalizer in self._finalizers:
            finalizer.detach()

    def end(self) -> None:
        self.leave()
        for berth in self.berths:
            berth.forget_now(self.key)
