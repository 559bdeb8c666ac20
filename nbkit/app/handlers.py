"""The page's routes: its files, its requests, its pictures and its downloads."""

from __future__ import annotations

import base64
import io
import json
import zipfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from jupyter_server.base.handlers import APIHandler, JupyterHandler
from tornado import web

from nbkit.app import results
from nbkit.app.painting import LABELS
from nbkit.app.storage import Json
from nbkit.app.workspace import RESULTS, Workspace
from nbkit.painting import javascript, stylesheet

Ask = Callable[[str, Json], Awaitable[Json]]
CHUNK = 2**20
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_OF_PAINTING = {"painter.js": javascript, "painter.css": stylesheet}


class _PrivateHandler(JupyterHandler):
    """Refuses a request that has neither the token nor the cookie that the token gives."""

    def initialize(self, ask: Ask, directory: Path) -> None:
        self.ask, self.directory = ask, directory

    async def prepare(self) -> None:  # type: ignore[override]
        await super().prepare(_redirect_to_login=False)

    def write_error(self, status_code: int, **details: Any) -> None:
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        refusal = "Open the whole address that nbkit printed, with the token at its end."
        self.finish(refusal if status_code == 403 else f"Error {status_code}.")


class PageHandler(_PrivateHandler):
    def get(self, name: str | None) -> None:
        path = Path(__file__).with_name(name or "page.html")
        self.set_header("Content-Type", f"{_TYPES[path.suffix]}; charset=utf-8")
        self.set_header("Cache-Control", "no-cache")
        self.xsrf_token  # noqa: B018 - This sets the cookie that the page's requests must repeat.
        self.finish(_OF_PAINTING[path.name]() if path.name in _OF_PAINTING else path.read_bytes())


class RequestHandler(APIHandler):
    """As all of Jupyter's API, it also refuses requests from other sites."""

    def initialize(self, ask: Ask, directory: Path) -> None:
        self.ask = ask

    @web.authenticated
    async def post(self, name: str) -> None:
        if name not in {"state", "paint", *Workspace.ACTIONS}:
            raise web.HTTPError(404)
        self.finish(json.dumps(await self.ask(name, self.get_json_body() or {})))


class PictureHandler(_PrivateHandler):
    async def get(self, owner: str, row: str, column: str) -> None:
        which = {"owner": owner, "row": int(row), "column": int(column)}
        try:
            which |= {"axis": int(self.get_argument("axis", "0"))}
            which |= {"place": float(self.get_argument("place", "0.5"))}
        except ValueError:
            raise web.HTTPError(400) from None
        reply = await self.ask("picture", which)
        if "png" not in reply:
            raise web.HTTPError(404)
        self.set_header("Content-Type", "image/png")
        self.finish(base64.b64decode(reply["png"]))


class _Response(io.RawIOBase):
    """A response as a file that cannot seek."""

    def __init__(self, handler: web.RequestHandler) -> None:
        self._handler = handler

    def write(self, data: Any) -> int:
        self._handler.write(bytes(data))
        return len(data)


class DownloadHandler(_PrivateHandler):
    """Sends a folder of results or of labels as a zip, in chunks so that it may be of any size."""

    async def get(self, kind: str, name: str) -> None:
        folder = self.directory / kind / name
        if not (results.is_complete(folder) if kind == RESULTS else folder.is_dir()):
            raise web.HTTPError(404)
        self.set_header("Content-Type", "application/zip")
        self.set_attachment_header(f"nbkit-{kind}-{name}.zip")
        with zipfile.ZipFile(_Response(self), "w") as archive:
            for path in sorted(results.files_in(folder)):
                member = zipfile.ZipInfo.from_file(path, path.relative_to(folder))
                with path.open("rb") as source, archive.open(member, "w") as packed:
                    while chunk := source.read(CHUNK):
                        packed.write(chunk)
                        await self.flush()


def routes(ask: Ask, directory: Path) -> list[Any]:
    given = {"ask": ask, "directory": directory}
    return [
        (r"/((?:page|painter)\.(?:js|css)|elements\.js)?", PageHandler, given),
        (r"/page/(\w+)", RequestHandler, given),
        (r"/pictures/([\w-]+)/(\d+)/(\d+)", PictureHandler, given),
        (rf"/({RESULTS}|{LABELS})/(\d+-[a-z-]+)\.zip", DownloadHandler, given),
    ]
