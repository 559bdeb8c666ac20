"""The driver of a run that trains on workers.

The run is in one of three places:

- On its workers. Commands go there, and a thread here follows its news.
- Parked, because its workers were lost or needed for something else. A loop on this machine
  answers questions, and any other command puts it on workers again.
- At home, for good, once it or its session is closed. It is then a run like any other.
"""

from __future__ import annotations

import secrets
import threading
import time
from concurrent.futures import Future
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from nbkit.base import checks, threads
from nbkit.cluster.berth import NoWorkerError
from nbkit.cluster.link import POLL, Link
from nbkit.cluster.loader_view import LoaderView
from nbkit.cluster.lodging import Lodging
from nbkit.cluster.messages import LostError, SupersededError, UnreachableError
from nbkit.cluster.news import position
from nbkit.run import Run
from nbkit.run.control.driver import Driver
from nbkit.run.control.loop import Loop
from nbkit.run.dormant import DormantDriver
from nbkit.run.io.autosave import Autosave
from nbkit.run.state.history import History
from nbkit.run.status import Status

if TYPE_CHECKING:
    from nbkit.cluster.placing import OnWorkers
    from nbkit.cluster.session import WorkerSession

QUESTIONS = Loop.OFFHAND | {
    *(
        "best",
        "branch",
        "measure_layers",
        "past_weights",
        "prefetch",
        "preview",
        "record",
        "weights",
    )
}
WAITING = "No worker is left, so the run is waiting for one. It goes on as soon as one joins."


class RemoteDriver(Driver):
    def __init__(self, placement: OnWorkers, run: Run, lodging: Lodging) -> None:
        super().__init__(run)
        self.placement = placement
        self._callbacks = run._callbacks
        self._link = Link(lodging)
        self._local: tuple[object, DormantDriver] | None = None
        self._home: DormantDriver | None = None
        self._warned = self._retired = False
        self._autosave: Autosave | None = None
        self._saved: object = None
        self._saving = threading.RLock()
        self._tokens: dict[Future[Any], str] = {}
        self._stirred = threading.Event()
        self._tending = threading.Lock()
        self._thread: threading.Thread | None = None
        for session in placement.sessions:
            session._enrol(self, run)
        self._stir()

    # Reading.

    @property
    def status(self) -> Status:
        return (self._home or self._link.mirror).status

    def snapshot(self) -> tuple[Status, History]:
        return (self._home or self._link.mirror).snapshot()

    @property
    def progress(self) -> tuple[int, int] | None:
        return (self._home or self._link.mirror).progress

    @property
    def busy(self) -> bool:
        if self._home:
            return self._home.busy
        lodging, mirror = self._link.lodging, self._link.mirror
        away = mirror.status.state == "running" if lodging is None else lodging.is_doubtful
        return away or super().busy or (lodging is None and not mirror.is_kept)

    @property
    def belongs(self) -> bool:
        """Whether it is still one of its sessions' runs."""
        return self._home is None and not self._retired

    @property
    def is_lodged(self) -> bool:
        return self._link.lodging is not None

    @property
    def loader(self) -> Any:
        return self._home.loader if self._home else LoaderView(self, self._link)

    @property
    def on_own_thread(self) -> bool:
        return self._home is not None and self._home.on_own_thread

    def wait(self, timeout: float) -> bool:
        if self._home:
            return self._home.wait(timeout)
        with self._link.changed:
            halted = self._link.changed.wait_for(lambda: self.status.state != "running", timeout)
        if halted:
            self._save_if_due()
        return halted

    # Commands.

    def call(self, command: str, *arguments: Any, token: str = "") -> Any:
        if command in ("close", "retire") and self._home is None:
            return self._end(command)
        asks, link = command in QUESTIONS, self._link
        while self._home is None:
            lodging = None
            try:
                if (lodging := self._lodging_for(command)) is None:
                    if self._home is None:
                        return self._while_parked(command, arguments)
                    break
                result = link.command(lodging, not asks, token, command, arguments)
            except LostError:
                if lodging is not None:
                    link.lose(lodging)
            except SupersededError as error:
                self._give_way(error)
                if not asks:
                    raise
            except (NoWorkerError, UnreachableError):
                if not asks:
                    self._stir()
                    raise
                return self._stand_in().call(command, *arguments)
            except KeyboardInterrupt:
                self._stir()  # The worker may carry it out all the same.
                raise
            else:
                if not asks or command == "prefetch":
                    self._retired &= asks
                    self._stir()
                    self._save_if_due()
                return result
        if command in ("start", "step", "resume") and not (self._warned or self.status.closed):
            self._warned = True
            checks.warn(
                "This run no longer has a worker, so it trains on this machine's CPU. For a "
                "worker, use run.fork(on=session); for a GPU here, run.fork(device='auto')."
            )
        return self._home.call(command, *arguments)

    def _lodging_for(self, command: str) -> Lodging | None:
        link = self._link
        with link.moving:
            if link.lodging is not None and link.lodging.is_lost:
                link.lose(link.lodging)
            if link.lodging is None and self._home is None:
                wanted = command not in QUESTIONS or not link.mirror.is_kept
                if not self.placement.is_open:
                    self.go_home(leave_going=False)
                elif wanted and command not in ("pause", "stop"):
                    run: Any = self._owner()
                    link.lodge(lambda: self.placement.lodge(run))
                    self._local = None
                    self._stir()
            return link.lodging

    def _while_parked(self, command: str, arguments: tuple[Any, ...]) -> Any:
        if command in QUESTIONS:
            return self._stand_in().call(command, *arguments)
        with self._link.moving:
            if self._link.lodging is not None:  # It has found a worker meanwhile.
                return self.call(command)
            self._link.halt()
            if command == "stop":
                self._drop_target()
        return self._save_if_due()

    def _drop_target(self) -> None:
        status = self.status
        if status.target is not None:
            state = "idle" if status.state == "paused" else status.state
            self._link.change(state=state, target=None, goal=None)

    def _stand_in(self) -> DormantDriver:
        """A halted copy on this machine."""
        with self._link.changed:
            handover = self._link.mirror.handover()
        status = handover.status
        version = position(status), status.goal
        if self._local is None or self._local[0] != version:
            handover = handover._replace(status=status._replace(state="idle"))
            self._local = version, DormantDriver(handover, self.placement.device, (), self)
        return self._local[1]

    def submit(self, command: str, *arguments: Any) -> Future[Any]:
        if self._home:
            return self._home.submit(command, *arguments)
        future: Future[Any] = Future()
        self._tokens[future] = token = secrets.token_hex(8)

        def work(owner: object) -> None:
            try:
                future.set_result(self.call(command, *arguments, token=token))
            except BaseException as error:
                future.set_exception(error)
            del self._tokens[future]

        self._stir()
        threads.start("ask", work, self._owner())
        return future

    def cancel(self, future: Future[Any]) -> None:
        token, lodging = self._tokens.get(future), self._link.lodging
        if token is not None and lodging is not None:
            with suppress(ConnectionError, SupersededError):
                lodging.ask("cancel", token)
        elif self._home:
            self._home.cancel(future)

    # Leaving the workers.

    def park(self) -> None:
        self._link.park()
        self._save_if_due()

    def move_to(self, session: WorkerSession) -> None:
        """Has a parked run of one rank wake up there."""
        run: Any = self._owner()
        with self._link.moving:
            if len(self.placement.sessions) == 1 and not self.is_lodged:
                self.placement.sessions[0]._drivers.pop(self, None)
                run._placement = self.placement = self.placement.moved_to(session)
                session._enrol(self, run)

    def _end(self, command: str) -> None:
        link = self._link
        with link.moving:
            session = self.placement.sessions[0]
            if command == "retire" and session.keep_alive is None and self.status.steps_done:
                with suppress(ConnectionError, SupersededError):  # Detached work is never dropped.
                    if (lodging := link.lodging) is not None:
                        said = lodging.berths[0].ask("session", "save", lodging.key)
                        print(f"nbkit: a detached run is being replaced. {said}")
            self.park()
            if (autosave := self._autosave) is not None:
                for problem in self._save(autosave):
                    link.note(problem)
                self._autosave = None
                autosave.release()
            self._drop_target()
            self._retired = True
            if command == "close":
                link.change(closed=True)
                self.go_home(leave_going=False)

    def _give_way(self, error: SupersededError) -> None:
        with self._link.moving:
            if self._home is None:
                self._link.leave_going()
                self._link.note(f"{error} This is the run as it was last seen here.")
                self.go_home(leave_going=True)

    def go_home(self, leave_going: bool) -> None:
        """With `leave_going`, what comes home is a copy, and the worker takes over the saving."""
        link = self._link
        with link.moving:
            if self._home is not None:
                return
            if leave_going:
                link.leave_going()
            else:
                self.park()
            autosave, self._autosave = self._autosave, None
            if leave_going and autosave is not None:
                autosave.release()
            handover, device = link.mirror.handover(), self.placement.device
            home = DormantDriver(handover, device, self._callbacks, self._owner() or self)
            home.set_autosave(None if leave_going else autosave)
            self._home, self._local = home, None

    # Autosave. The directory is this machine's, so the saving is done here.

    def _progress_mark(self) -> tuple[object, object]:
        status = self.status
        return status.goal, position(status)

    def set_autosave(self, autosave: Autosave | None) -> None:
        if self._home:
            return self._home.set_autosave(autosave)
        self._autosave, self._saved = autosave, self._progress_mark()

    def _save_if_due(self) -> None:
        autosave, link = self._autosave, self._link
        if autosave is None or (link.lodging is None and not link.mirror.is_kept):
            return
        with self._saving:
            saved: Any = self._saved
            mark, halted = self._progress_mark(), self.status.state != "running"
            due = mark != saved and (halted or autosave.due() or mark[0] != saved[0])
            problems = self._save(autosave) if due else []
        for problem in problems:
            if link.lodging is None:
                link.note(problem)
            else:
                self.call("note", problem)

    def _save(self, autosave: Autosave) -> list[str]:
        def record() -> Any:
            if (lodging := self._link.lodging) is None:
                return self._stand_in().call("record")
            return self._link.command(lodging, False, "", "record", ())

        with self._saving:
            self._saved = self._progress_mark()
            return autosave.save(record)

    # Following the run.

    def _stir(self) -> None:
        with self._tending:
            self._stirred.set()
            if self._thread is None:
                self._thread = threads.start("mirror", self._tend, self._owner())

    def _needs_tending(self) -> bool:
        link = self._link
        with self._tending:
            unkept = link.lodging is not None and not link.mirror.is_kept
            active = self.status.state == "running" or self._tokens or self._stirred.is_set()
            if self._home is None and (active or unkept):
                return True
            self._thread = None
            return False

    def _tend(self, owner: object) -> None:
        while self._needs_tending():
            running = self.status.state == "running"
            self._stirred.clear()
            if not running:  # So that the loader has filled its ring, or a command has begun.
                self._stirred.wait(POLL)
            if not self._follow():
                time.sleep(POLL)

    def _follow(self) -> bool:
        """Whether there was news."""
        link, lodging = self._link, None
        try:
            with link.moving:  # Or a run that is just being parked would be put back.
                lodging = self._lodging_for("resume" if self.status.state == "running" else "pause")
            if lodging is None:
                return False
            heard = link.poll(lodging)
            if link.keep_is_due:
                link.keep(lodging)
            self._save_if_due()
            return heard
        except LostError:
            if lodging is not None:
                link.lose(lodging)
        except NoWorkerError:
            link.note(WAITING)
        except UnreachableError as error:
            link.change(notice=f"{error} The run may be going on there.")
        except SupersededError as error:
            self._give_way(error)
        except Exception as error:
            link.park()
            link.change(state="failed", error=error)
        return False
