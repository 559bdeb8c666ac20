"""HDF5 files, as h5py writes them."""

from pathlib import Path

import h5py

STORAGE = "chunks", "compression", "compression_opts", "shuffle"


def save(path, arrays, **attributes):
    """Write datasets by their names. All get the attributes, and any options in `STORAGE`."""
    options = {key: attributes.pop(key) for key in STORAGE if key in attributes}
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, array in arrays.items():
            file.create_dataset(name, data=array, **options).attrs.update(attributes)
    return Path(path)
