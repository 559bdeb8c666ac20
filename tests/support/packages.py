"""Runs BioImage.IO packages as `bioimageio.core` does, to compare them with nbkit."""

import re
import socket
import zipfile
from contextlib import contextmanager

import numpy as np
import pytest
import ruyaml


@contextmanager
def offline():
    """Fail if anything looks up a host or connects, even if it then swallows the error."""
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("This test has no network.")

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(socket, "getaddrinfo", refuse)
        for method in "connect", "connect_ex", "sendto":
            patch.setattr(socket.socket, method, refuse)
        yield
    assert not tried


def read(path, name):
    with zipfile.ZipFile(path) as archive:
        return archive.read(name)


def rdf(path):
    return ruyaml.YAML(typ="safe").load(read(path, "rdf.yaml"))


def readme(path):
    return read(path, "README.md").decode()


def assert_passes(path):
    import bioimageio.core

    summary = bioimageio.core.test_model(path)
    assert summary.status == "passed", summary.format_md()
    assert any(detail.name.startswith("Reproduce test outputs") for detail in summary.details)


def predict(path, image, blocks=None):
    """Return the output for an image with its channels last, whole or in blocks of some sides."""
    import bioimageio.core as core

    model = core.load_model_description(path, perform_io_checks=False)
    ids = [axis.id for axis in model.inputs[0].axes]
    tensor = core.Tensor(np.moveaxis(image, -1, 0)[None], dims=ids)
    shape = blocks and {"input": dict(zip(ids, (1, image.shape[-1], *blocks), strict=True))}
    sample = core.Sample({"input": tensor}, {}, "image")
    result = core.predict(model=model, inputs=sample, input_block_shape=shape)
    return np.moveaxis(result.members["output"].data.to_numpy()[0], 0, -1)


def watershed(path):
    """Return the function that a package's README gives, for maps with their channels last."""
    exec(re.search(r"```python\n(.*?)```", readme(path), re.DOTALL)[1], names := {})
    return lambda maps: names["objects"](np.moveaxis(maps, -1, 0))
