"""Tells whether a file that nbkit has no reader for could be an image, and says what it is."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Container
from contextlib import suppress

from nbkit.images import origins, stores
from nbkit.images.formats import npy
from nbkit.images.formats.series import CUT_SHORT
from nbkit.images.sets.names import PLAIN_ENDINGS

_READ = f"{PLAIN_ENDINGS} czi nd2 lif lof h5 hdf5 hdf he5 ims emd nxs ozx"
_OTHER_FORMATS = {
    "pairs of .hdr and .img": "hdr img",
    "DICOM": "dcm dicom",
    "JPEG 2000": "jp2 j2k jpx",
    "JPEG XL": "jxl",
    "OpenEXR": "exr",
    "a camera's raw format": "cr2 cr3 nef arw dng orf raf rw2 raw",
    "video": "avi mp4 mov mkv",
    "archives of arrays": "npz mat",
    "this format": "oib oif oir vsi zvi dv r3d dm3 dm4 ser ics ids mrxs nrrd mha mhd fits psd xcf "
    "tga pcx",
}
_KINDS = {ending: kind for kind, endings in _OTHER_FORMATS.items() for ending in endings.split()}
_NO_IMAGES = (
    "nbkit safetensors pt pth ckpt onnx pkl pickle joblib parquet feather sqlite db log pdf eps ps "
    "doc docx xls xlsx ppt pptx odt ods odp key pzfx prism rtf txt csv tsv json xml ome lifext roi "
    "lut icc icm ico lnk url ttf otf woff woff2 mp3 wav pyc pyd so dll dylib exe o a jar class whl"
)
_ENDING = re.compile(r"\.(nii\.gz|\w+)$")


def _ending_of(name: str) -> str:
    return found[1] if (found := _ENDING.search(name.lower())) else ""


def why(name: str, origin: origins.Origin, beside: Container[str]) -> str | None:
    """Return the reason for leaving out a file in no known format, or None if it is no image.

    It raises OSError for one that could be an image, but is out of reach. `beside` has the other
    files' names without their folders, which tell whether a zip has been unpacked.
    """
    ending = _ending_of(name)
    if isinstance(origin, stores.Store):
        origin.entries("")  # It raises for a folder that could not be listed.
        return "some of its files cannot be read"
    if ending in _KINDS:
        instead = "one NIfTI file or TIFF" if ending in ("hdr", "img") else "TIFF"
        return f"nbkit does not read {_KINDS[ending]}: export it as {instead}"
    if (
        ending in ("gz", "bz2", "xz", "zst")
        and _ending_of(name[: -len(ending) - 1]) in _READ.split()
    ):
        return "it is compressed: unpack it"
    if ending in _NO_IMAGES.split() or "tfevents" in name:
        return None
    with origin.open() as file:
        start = file.read(1024)
        if start.startswith(npy.MAGIC):  # A table or a list.
            return None
        if ending in _READ.split():
            return "it is damaged, or not in a format that nbkit reads" if start else CUT_SHORT
        if ending == "zip":
            with suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
                names = (member.rpartition("/")[2] for member in archive.namelist())
                endings = {_ending_of(n) for n in names if n not in beside and n[:1] != "."}
                if endings.intersection([*_READ.split(), *_KINDS]):
                    return "it is a zip of images: unpack it, or give it as the source"
                return None
    is_text = not re.search(rb"[\0-\6\x0e-\x1a]", start) or start[:2] in (b"\xff\xfe", b"\xfe\xff")
    if is_text or len(start) < 1024:
        return None
    return "it is not in a format that nbkit reads"
