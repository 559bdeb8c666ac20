"""The pictures that nbkit draws of results. Each is marked, so that none is ever read as data."""

from __future__ import annotations

import io

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from nbkit.images.formats.series import FormatError

FOLDER, ENDING = "previews", ".nbkit-preview.png"
"""The preview of a file of labels is in this folder, under that file's name with this ending."""
_KEY, _MARK = "Software", "nbkit preview"


class PreviewError(FormatError):
    pass


def png(picture: Image.Image) -> bytes:
    """Return a PNG file that `refuse` knows under any name."""
    (text := PngInfo()).add_text(_KEY, _MARK)
    picture.save(file := io.BytesIO(), "PNG", compress_level=1, pnginfo=text)
    return file.getvalue()


def refuse(picture: Image.Image) -> None:
    """Raise for an opened file that `png` made."""
    if picture.info.get(_KEY) == _MARK:
        raise PreviewError("it is a preview that nbkit drew: use the result that it shows")
