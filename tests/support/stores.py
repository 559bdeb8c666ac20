"""OME-Zarr stores with known values, laid out as the programs that make them do."""

import json
import zipfile
from pathlib import Path

import ngff_zarr
import zarr

STEPS = {"t": 30.0, "c": 1.0, "z": 2.0, "y": 0.5, "x": 0.5}
_AXES = {
    "t": {"type": "time", "unit": "second"},
    "c": {"type": "channel"},
    **{name: {"type": "space", "unit": "micrometer"} for name in "zyx"},
}


def group(path, version="0.5", **own):
    """Write a group with OME's attributes, where that version has them."""
    attributes = {"ome": {"version": version, **own}} if version >= "0.5" else own
    return zarr.create_group(
        Path(path), zarr_format=2 if version < "0.5" else 3, attributes=attributes
    )


def image(path, values, axes, version="0.5", levels=2, names=(), own=None, **options):
    """Write an image whose levels halve Y and X and round down, as bioformats2raw's do."""
    datasets = []
    for level in range(levels):
        steps = [2**level if axis in "yx" else 1 for axis in axes]
        scale = [STEPS[axis] * step for axis, step in zip(axes, steps, strict=True)]
        moves = [{"type": "scale", "scale": scale}]
        moves += [{"type": "translation", "translation": [10.0 * (a == "x") for a in axes]}]
        datasets += [{"path": str(level), "coordinateTransformations": moves}]
        array = values[tuple(slice(step - 1, None, step) for step in steps)]
        chunks = tuple(16 if axis in "yx" else 1 for axis in axes)
        more = {"dimension_names": list(axes)} if version >= "0.5" else {"zarr_format": 2}
        zarr.create_array(Path(path, str(level)), data=array, **{"chunks": chunks} | more | options)
    entry = {"axes": [{"name": axis, **_AXES[axis]} for axis in axes], "datasets": datasets}
    if version < "0.4":
        entry = {"datasets": [{"path": one["path"]} for one in datasets]}
        entry |= {"axes": list(axes)} if version == "0.3" else {}
    entry |= {"version": version} if version < "0.5" else {}
    window = {"min": 0, "max": 65535, "start": 50, "end": 900}
    channels = [{"label": name, "color": "00FF00", "window": window} for name in names]
    omero = {"omero": {"channels": channels}} if names else {}
    group(path, version, multiscales=[entry], **omero, **(own or {}))
    return Path(path)


def labels(path, name, values, axes, version="0.5", **options):
    if not Path(path, "labels").exists():
        group(Path(path, "labels"), version, labels=[name])
    image(Path(path, "labels", name), values, axes, version, own={"image-label": {}}, **options)


def plate(path, fields, axes, version="0.5", **options):
    """Write a plate, given the values of each field under a name such as "A/1/0"."""
    wells = list(dict.fromkeys(name.rpartition("/")[0] for name in fields))
    rows, columns = (list(dict.fromkeys(well.split("/")[i] for well in wells)) for i in (0, 1))
    listed = [
        {"path": w, "rowIndex": rows.index(w[0]), "columnIndex": columns.index(w[2:])}
        for w in wells
    ]
    named = {"rows": [{"name": n} for n in rows], "columns": [{"name": n} for n in columns]}
    group(path, version, plate={"name": "screen", "wells": listed, **named})
    for row in rows:
        zarr.create_group(Path(path, row), zarr_format=2 if version < "0.5" else 3)
    for well in wells:
        own = [{"path": name[len(well) + 1 :]} for name in fields if name.startswith(f"{well}/")]
        group(Path(path, well), version, well={"images": own})
    for name, values in fields.items():
        image(Path(path, name), values, axes, version, **options)


def edit(path, change):
    """Let a function change a file of metadata in place."""
    content = json.loads(Path(path).read_text())
    change(content)
    Path(path).write_text(json.dumps(content))


def zipped(folder, path, inner="", compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w", compression) as archive:
        for key in contents(folder):
            archive.write(Path(folder, key), inner + key)


def contents(folder):
    files = sorted(path for path in Path(folder).rglob("*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def attributes(path):
    return zarr.open(Path(path), mode="r").attrs.asdict()


def validated(path, version):
    """Return an image as ngff-zarr reads it, whose chunks zarr has no part in decoding."""
    ngff_zarr.validate(attributes(path), version)
    return ngff_zarr.from_ome_zarr(str(path), validate=True)
