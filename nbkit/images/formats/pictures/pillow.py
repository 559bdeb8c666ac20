"""JPEG, PNG, WebP, BMP, GIF, AVIF and PNM. Of an animation, the first frame."""

from __future__ import annotations

import importlib
import io
import struct
from dataclasses import replace
from typing import IO, Any

import numpy as np
from PIL import Image, ImageFile

from nbkit.images.formats import colour
from nbkit.images.formats.pictures import jpeg, preview_files
from nbkit.images.formats.series import (
    CUT_SHORT,
    Colour,
    Decoding,
    FormatError,
    PictureMetadata,
    Series,
    UnknownFormatError,
    picture,
)
from nbkit.images.pixels import stored

_GREY = {"1", "L", "LA", "La", "I", "F", "I;16", "I;16B", "I;16L", "I;16N"}
_PLUGINS = {
    "JPEG": "Jpeg",
    "PNG": "Png",
    "BMP": "Bmp",
    "GIF": "Gif",
    "WEBP": "WebP",
    "PPM": "Ppm",
    "AVIF": "Avif",
}
_ORIENTATION = 0x0112
_ENDS = {"PNG": b"IEND\xaeB`\x82", "GIF": b"\0;"}
SPARE_ZEROS = bytes(16)
"""More than an encoder adds after the last bit that it needs."""


def _open(file: IO[bytes]) -> Image.Image:
    """Open an image without `Image.open`, whose limit on size is global and lower than ours."""
    start = file.read(16)
    for name, plugin in _PLUGINS.items():
        if name not in Image.OPEN:
            importlib.import_module(f"PIL.{plugin}ImagePlugin")
        factory, accepts = Image.OPEN[name]
        if accepts is not None and accepts(start) is True:
            file.seek(0)
            try:
                return factory(file, "")
            except (SyntaxError, IndexError, TypeError, struct.error) as error:
                raise UnknownFormatError from error
    raise UnknownFormatError


class _Exact(io.BytesIO):
    """A file whose end is an error. Other libraries may have told Pillow to make up the rest."""

    def read(self, size: int | None = -1) -> bytes:
        if not (data := super().read(size)) and size:
            raise FormatError(CUT_SHORT)
        return data


def _orientation(image: Image.Image) -> Any:
    """Return the EXIF orientation from the header alone: `getexif` would decode a whole PNG."""
    holders = {"PNG": {"exif"}, "JPEG": {"exif", "xmp"}}.get(image.format or "")
    if holders and holders.isdisjoint(image.info):
        return 1
    try:
        return image.getexif().get(_ORIENTATION)
    except (SyntaxError, ValueError, struct.error):  # Garbled EXIF does not spoil the picture.
        return 1


def _colour_codes(file: IO[bytes]) -> tuple[int, int]:
    """An AVIF's primaries and transfer curve, which Pillow does not pass on."""
    file.seek(0)
    head = file.read(65536)
    at = head.find(b"colrnclx") + 8
    return struct.unpack_from(">HH", head, at) if 8 <= at <= len(head) - 4 else (1, 13)


def read_series(file: IO[bytes]) -> Series:
    preview_files.refuse(image := _open(file))
    if image.format == "AVIF":
        colour.check_transfer(_colour_codes(file)[1])
    orientation = _orientation(image)
    grey, alpha = image.mode in _GREY, image.has_transparency_data
    dtype = {"I": np.uint16, "F": np.float32}.get(image.mode[0], np.uint8)
    if image.format == "PNG":
        depth, kind = _png_kind(file)
        grey, dtype = kind in (0, 4), np.uint16 if depth == 16 else np.uint8
    across, down = (float(value) for value in image.info.get("dpi", (0, 0)))
    dpi = (down, across) if orientation in (5, 6, 7, 8) else (across, down)
    size = colour.upright_size(image.height, image.width, orientation)
    meaning = Colour(1 if grey else 3, alpha, np.dtype(dtype))
    series = picture(*size, meaning, _decode, dpi if across > 0 and down > 0 else None, _metadata)
    is_deep_ppm = image.mode == "RGB" and (_pnm_maximum(image) or 0) > 255
    if is_deep_ppm or (image.format == "AVIF" and _avif_bits(file) > 8):
        meaning = meaning._replace(dtype=np.dtype(np.uint16))
        decode = _decode_deep_ppm if is_deep_ppm else _decode_deep_avif
        deep = picture(*size, meaning, decode, series.dpi, _metadata)
        series = replace(deep, at_eight_bits=series)
    is_animated = image.format != "MPO" and getattr(image, "is_animated", False)
    return replace(series, has_more_frames=True) if is_animated else series


def _metadata(file: IO[bytes]) -> PictureMetadata:
    image = _open(file)
    bits = _avif_bits(file) if image.format == "AVIF" else None
    return PictureMetadata(image.info.get("exif"), bits, _pnm_maximum(image))


def _pnm_maximum(image: Any) -> int | None:
    """Return the count that is white in a PNM whose values Pillow rescales."""
    is_rescaled = image.format == "PPM" and image.mode != "1" and image.tile[0][0] != "raw"
    return image.tile[0][3][-1] if is_rescaled else None


def _decode_deep_ppm(file: IO[bytes], _: Decoding) -> np.ndarray:
    """Pillow would cut colours to 8 bits."""
    image: Any = _open(file)
    (decoder, _box, offset, (_mode, maximum)) = image.tile[0]
    file.seek(offset)
    data, count = file.read(), 3 * image.height * image.width
    if decoder == "ppm_plain":
        values = np.array(data.split(), np.uint16)
    else:
        values = np.frombuffer(data, ">u2", len(data) // 2)
    if values.size < count:
        raise FormatError(CUT_SHORT)
    values = values[:count].reshape(image.height, image.width, 3).clip(max=maximum)
    return np.rint(values * (65535 / maximum)).astype(np.uint16)


def _avif_bits(file: IO[bytes]) -> int:
    """Return the depth in an AVIF's first configuration of its codec."""
    file.seek(0)
    head = file.read(65536)
    flags = head[at + 6] if 0 <= (at := head.find(b"av1C")) < len(head) - 6 else 0
    return 8 if not flags & 0x40 else 12 if flags & 0x20 else 10


def _decode_deep_avif(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    import imagecodecs

    _check_coded_end(file)
    image, bits, primaries = _open(file), _avif_bits(file), _colour_codes(file)[0]
    file.seek(0)
    pixels = stored(imagecodecs.avif_decode(file.read(), 0), "It")
    colours, profile = 1 if image.mode in _GREY else 3, image.info.get("icc_profile")
    if pixels.shape[2] < 3 and colours == 3:  # Some versions of Pillow take grey as RGB.
        pixels = pixels[..., [0, 0, *range(pixels.shape[2])]]
    if decoding is not Decoding.LABELS:
        pixels = colour.to_srgb(colour.widen(pixels, bits), colours, profile, decoding)
        pixels = pixels if profile else colour.from_primaries(pixels, primaries)
    return colour.upright(pixels, _orientation(image))


def _png_kind(file: IO[bytes]) -> bytes:
    """The bit depth and the colour type."""
    file.seek(24)
    return file.read(2)


def _check_end(file: IO[bytes], end: bytes) -> None:
    """Raise if a file has zeros in the place of its end, as an unfinished copy may."""
    file.seek(-8, io.SEEK_END)
    if not any(file.read()):
        file.seek(0)
        if not file.read().rstrip(b"\0").endswith(end):
            raise FormatError(CUT_SHORT)


def coded_end(data: bytes) -> int:
    """Return where the compressed pixels of a still WebP, an AVIF or a HEIC end, or else 0."""
    at = 12 if (is_webp := data.startswith(b"RIFF")) else 0
    while at + 8 <= len(data):
        if is_webp:
            kind, size = struct.unpack_from("<4sI", data, at)
            end = at + 8 + size
        else:
            size, kind = struct.unpack_from(">I4s", data, at)
            size = int.from_bytes(data[at + 8 : at + 16]) if size == 1 else size
            end = at + size if size >= 8 else len(data)
        if kind in (b"VP8 ", b"VP8L", b"mdat"):
            return end
        at = end + end % 2 * is_webp
    return 0


def _check_coded_end(file: IO[bytes]) -> None:
    """Raise if the pixels of a WebP or an AVIF, which have no end mark, end in unused zeros.

    A flat picture may rightly end in zeros, but other bytes in their place then change it.
    """

    def content(data: bytes) -> tuple[bytes, Any]:
        image = _open(io.BytesIO(data))
        return image.tobytes(), image.info.get("exif")

    file.seek(0)
    end = coded_end(data := file.read())
    file.seek(0)
    if data.endswith(SPARE_ZEROS, 0, end):
        given = content(data)
        try:
            changed = content(
                data[: end - len(SPARE_ZEROS)] + b"\xa5" * len(SPARE_ZEROS) + data[end:]
            )
        except (OSError, RuntimeError, ValueError, SyntaxError, EOFError):
            return
        if changed == given:
            raise FormatError(CUT_SHORT)


def _check_rows(file: IO[bytes], image: Any) -> None:
    """Raise if the bytes of an uncompressed photo break off within a row, and only zeros follow.

    A black border begins with a row, and a mask or a dark field has zeros in the row before too.
    """
    if image.tile[0][0] not in ("raw", "ppm"):
        return
    file.seek(-len(SPARE_ZEROS), io.SEEK_END)
    if file.read() != SPARE_ZEROS:
        return
    file.seek(image.tile[0][2])
    stride = len(data := file.read()) // image.height
    row, column = divmod(len(data.rstrip(b"\0")), max(stride, 1))
    if 0 < row < image.height - 1 and column < stride - len(SPARE_ZEROS):
        before = np.frombuffer(data, np.uint8, stride, (row - 1) * stride)
        is_filled = all(2 * np.count_nonzero(p) > p.size for p in np.array_split(before, 16))
        is_abrupt = column and before[column:].mean() > 16
        if is_abrupt and is_filled and len(np.unique(before)) > 16:
            raise FormatError(CUT_SHORT)


def _decode(file: IO[bytes], decoding: Decoding) -> np.ndarray:
    image = _open(_Exact(file.read()) if ImageFile.LOAD_TRUNCATED_IMAGES else file)
    if image.format in ("JPEG", "MPO"):
        jpeg.check_end(file)
    elif image.format in _ENDS:
        _check_end(file, _ENDS[image.format])
    elif image.format in ("WEBP", "AVIF"):
        _check_coded_end(file)
    elif image.format in ("BMP", "PPM"):
        _check_rows(file, image)
    depth, kind = _png_kind(file) if image.format == "PNG" else (8, 0)
    # Pillow cuts 16-bit colour to 8 bits, and loses the transparency of grey under 8 bits.
    is_clear_grey = image.format == "PNG" and kind == 0 and "transparency" in image.info
    if depth == 16 or (is_clear_grey and decoding is not Decoding.LABELS):
        import imagecodecs

        file.seek(0)
        pixels = stored(imagecodecs.png_decode(file.read()), "It")
        colours, profile = 1 if kind in (0, 4) else 3, image.info.get("icc_profile")
        if decoding is Decoding.LABELS:  # A colour that is declared clear is still a number.
            pixels = pixels if kind in (4, 6) else pixels[..., :colours]
        else:
            pixels = colour.to_srgb(pixels, colours, profile, decoding)
        return colour.upright(pixels, _orientation(image))
    pixels = pixels_of(image, decoding)
    if image.format == "AVIF" and "icc_profile" not in image.info:
        return colour.from_primaries(pixels, _colour_codes(file)[0])
    return pixels


def pixels_of(image: Image.Image, decoding: Decoding) -> np.ndarray:
    orientation = _orientation(image)
    if decoding is Decoding.LABELS or image.mode.startswith(("I", "F")):
        pixels = np.asarray(image)
        if image.format == "PPM" and image.mode == "I":  # Sixteen bits, in a 32-bit type.
            pixels = pixels.astype(np.uint16)
        return colour.upright(stored(pixels, "It"), orientation)
    mode = "L" if image.mode in _GREY else "CMYK" if image.mode == "CMYK" else "RGB"
    alpha = image.has_transparency_data
    converted = image if image.mode == mode + "A" * alpha else image.convert(mode + "A" * alpha)
    profile = image.info.get("icc_profile")
    pixels = colour.to_srgb(stored(converted, "It"), len(mode), profile, decoding)
    return colour.upright(pixels, orientation)
