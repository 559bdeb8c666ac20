"""Serves the page, and through Voilà the full dashboard, from one kernel that outlives any tab."""

from __future__ import annotations

import ast
import asyncio
import contextlib
import errno
import html
import json
import logging
import os
import signal
import sys
import tempfile
import threading
import webbrowser
from pathlib import Path
from typing import Any

import nbformat
from jupyter_client.kernelspec import KernelSpec, KernelSpecManager
from jupyter_client.session import Session
from jupyter_server.services.kernels.kernelmanager import AsyncMappingKernelManager
from tornado import httpserver, netutil, web
from traitlets.config import Config
from voila.app import Voila
from voila.tornado.handler import TornadoVoilaHandler

from nbkit.app import handlers, kernel
from nbkit.app.storage import Json

HOST, PORTS_TRIED = "127.0.0.1", 50
REPLY_SECONDS = 60
_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, getattr(signal, "SIGHUP", signal.SIGTERM)
_RESTARTED = (
    "nbkit stopped unexpectedly, perhaps for lack of memory, and has gone back to its last save."
)
_DASHBOARD = "from nbkit.app import kernel\n\nkernel.dashboard()"


class ThisPython(KernelSpecManager):
    """Gives the Python that has nbkit, whatever kernels the user has installed."""

    def find_kernel_specs(self) -> dict[str, str]:
        return {"python3": ""}

    def get_kernel_spec(self, kernel_name: str) -> KernelSpec:
        command = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        return KernelSpec(argv=command, display_name="Python 3", language="python")


class OneKernel(AsyncMappingKernelManager):
    """Gives every tab the kernel that was started first, and lets none shut it down."""

    is_ending = False

    async def start_kernel(self, **arguments: Any) -> str:  # type: ignore[override]
        running = self.list_kernel_ids()
        return running[0] if running else await super().start_kernel(**arguments)

    async def shutdown_kernel(self, *arguments: Any, **options: Any) -> None:  # type: ignore[override]
        if self.is_ending:
            await super().shutdown_kernel(*arguments, **options)


class Connection:
    """Sends the page's requests to the kernel, one at a time."""

    def __init__(self, manager: Any) -> None:
        # The kernel tells clients apart by their sessions, and Voilà's take the manager's own.
        session = Session(key=manager.session.key)
        self._client, self._lock = manager.client(session=session), asyncio.Lock()
        self._client.start_channels(iopub=False, stdin=False, hb=False, control=False)
        self._waiting: asyncio.Future[Any] | None = None
        self._notice: Json = {}
        self._is_closed = False
        manager.add_restart_callback(self._on_restart)

    def _on_restart(self) -> None:
        self._notice = {"notice": _RESTARTED}
        print(_RESTARTED, file=sys.stderr, flush=True)
        if self._waiting is not None:
            self._waiting.cancel()

    async def ask(self, name: str, arguments: Json) -> Json:
        request = json.dumps([name, arguments])
        code = {"reply": f"__import__('nbkit.app.kernel').app.kernel.answer({request!r})"}
        if name not in ("state", "picture", "paint"):
            self._notice = {}
        async with self._lock:
            if self._is_closed:
                return {"error": "nbkit is stopping."}
            self._is_closed = name == "close"
            sent = self._client.execute("", True, user_expressions=code, reply=True)
            self._waiting = waiting = asyncio.ensure_future(sent)
            await asyncio.wait([waiting], timeout=REPLY_SECONDS)
            if waiting.cancel() or waiting.cancelled():
                return self._notice or {"error": "nbkit is busy, and has not answered yet."}
        reply = waiting.result()
        value = reply["content"]["user_expressions"]["reply"]
        if value["status"] != "ok":
            return {"error": f"{value['ename']}: {value['evalue']}"}
        return json.loads(ast.literal_eval(value["data"]["text/plain"])) | self._notice

    async def close(self) -> None:
        """Have the kernel save every run. Raise if it cannot."""
        reply = await self.ask("close", {})
        self._client.stop_channels()
        if "error" in reply:
            raise OSError(f"Not all of your work is saved. {reply['error']}")


def _voila(home: Path, token: str) -> Any:
    """Return Voilà, set up to show the full dashboard. It is not listening."""
    back = nbformat.v4.new_markdown_cell("<a href='/' target='_self'>← Back to the page</a>")
    notebook = nbformat.v4.new_notebook(cells=[back, nbformat.v4.new_code_cell(_DASHBOARD)])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "", "language": "python"}
    nbformat.write(notebook, home / "dashboard.ipynb")
    config = Config()
    config.VoilaConfiguration.multi_kernel_manager_class = OneKernel
    config.VoilaConfiguration.kernel_spec_manager_class = ThisPython
    config.MappingKernelManager.buffer_offline_messages = False
    config.KernelManager.transport = "ipc" if sys.platform == "linux" else "tcp"
    voila = Voila(config=config, token=token, ip=HOST, log_level=logging.ERROR)
    voila.initialize([str(home / "dashboard.ipynb")])
    voila.connection_dir = str(home)
    return voila


def _bind(first: int) -> list[Any]:
    for port in range(first, first + PORTS_TRIED):
        try:
            return netutil.bind_sockets(port, HOST)
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                raise
    raise OSError(f"The {PORTS_TRIED} ports from {first} on are in use. Give another --port.")


def _open_browser(address: str, path: Path) -> None:
    """Open the address by way of a private file, as other users can read a command line."""
    with open(path, "w", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
        file.write(f'<meta http-equiv="refresh" content="0;url={html.escape(address)}">')
    threading.Thread(target=webbrowser.open, args=[path.as_uri()], daemon=True).start()


async def serve(directory: Path, folder: str, port: int, token: str, opens_browser: bool) -> None:
    """Serve until an interrupt or SIGTERM, and then save every run."""
    async with contextlib.AsyncExitStack() as stack:
        home, sockets = Path(stack.enter_context(tempfile.TemporaryDirectory())), _bind(port)
        voila, ended = _voila(home, token), asyncio.Event()
        loop = asyncio.get_running_loop()
        for number in _STOP_SIGNALS:
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(ended.set))
        settings = voila.init_settings() | {"allow_remote_access": False, "log_function": id}
        settings["allow_unauthenticated_access"] = False
        settings["ws_ping_timeout"] = 30_000  # Tornado warns of Jupyter's default.
        kernels = voila.kernel_manager
        environment = os.environ | {kernel.DIRECTORY: str(directory), kernel.FOLDER: folder}
        started = await kernels.start_kernel(
            kernel_name="python3", cwd=os.getcwd(), env=environment
        )
        stack.push_async_callback(kernels.shutdown_all)
        stack.callback(setattr, kernels, "is_ending", True)
        connection = Connection(kernels.get_kernel(started))
        stack.push_async_callback(connection.close)

        routes = handlers.routes(connection.ask, directory)
        for pattern, handler, *given in voila.init_handlers():
            routes.append(
                ("/dashboard" if handler is TornadoVoilaHandler else pattern, handler, *given)
            )
        server = httpserver.HTTPServer(web.Application(routes, **settings))
        server.add_sockets(sockets)
        stack.callback(server.stop)
        address = f"http://{HOST}:{sockets[0].getsockname()[1]}/?token={token}"
        print(f"Open this address in a browser:\n\n    {address}\n")
        print(f"Your work is saved in {directory}. Ctrl+C stops nbkit.", flush=True)
        if opens_browser:
            stack.callback((opener := directory / "open.html").unlink, missing_ok=True)
            _open_browser(address, opener)
        await ended.wait()
        print("Saving, and stopping…", flush=True)
        for number in _STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
