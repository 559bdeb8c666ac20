"""The class that users subclass and call: what can be done with any layer or model."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from nbkit.backend import Array, Device, Shape
from nbkit.backend.windows import to_float
from nbkit.base import checks
from nbkit.base.files import PathLike, as_path
from nbkit.functional.tensor import traced
from nbkit.graph.trace import current
from nbkit.nn import array_code, building, summary, tracing
from nbkit.nn.layer_base import LayerBase

if TYPE_CHECKING:
    from nbkit.inference.restore import Restored


class Layer(LayerBase):
    """The base of every layer. Subclass it to write `forward` and `backward` as array code.

    A `Module` is simpler and quicker, wherever `nbkit.functional` has what you need.
    Add `make_params` if it has weights, and `output_shape` if it changes the shape. Shapes are
    those of one sample: (height, width, channels), with a depth in front for a volume, or
    (features,). Arrays are whole batches.

    The code must be pure: all that changes must be in `params`. Set the class attribute `halo` to
    how many pixels away it looks, or `predict` cannot work in tiles. Calling a layer gives its bare
    output for a batch or for one sample.

    Args:
        name: A label, under which a `MultiOptimizer` finds the layer.

    Example:
        >>> class Double(nk.Layer):
        ...     def forward(self, x):
        ...         return 2 * x
        ...     def backward(self, x, dy):
        ...         return 2 * dy
        >>> Double().build((2,))([1.0, 2.0]).tolist()
        [2.0, 4.0]
    """

    def _forward(self, *args: Any, **kwargs: Any) -> Any:
        return array_code.layer_output(self, *args, **kwargs)

    def forward(self, x: Array) -> Array:
        """Return the output for a batch. Write this in a layer of your own.

        Args:
            x: The batch: a NumPy array, or a CuPy array on a GPU.

        Example:
            >>> class Square(nk.Layer):
            ...     def forward(self, x):
            ...         return x * x
            >>> Square().build((1,))([3.0]).tolist()
            [9.0]
        """
        raise NotImplementedError(f"{type(self).__name__} needs a method forward(self, x).")

    def backward(self, x: Array, dy: Array) -> Array:
        """Return the gradient of the input, and set each parameter's `grad`.

        Args:
            x: The batch that `forward` was given.
            dy: The gradient of the output.

        Example:
            >>> class Square(nk.Layer):
            ...     def forward(self, x):
            ...         return x * x
            ...     def backward(self, x, dy):
            ...         return 2 * x * dy
            >>> bool(nk.check_gradients(Square()))
            True
        """
        raise NotImplementedError(
            f"{type(self).__name__} needs a method backward(self, x, dy). Or subclass nk.Module, "
            f"which works it out."
        )

    def build(self, shape: Shape, seed: int = 0) -> Self:
        """Make the parameters, and return the layer. A run does this by itself.

        A second call makes them anew, and `input_shape` says for what. Parts that had weights
        before they became part of this model keep them. Layers that you build one by one get
        different random weights in the whole, unless you give them one seed other than 0.

        Args:
            shape: The shape of one input.
            seed: Decides the starting weights.

        Example:
            >>> nk.Dense(10).build((784,)).built
            True
        """
        sides = checks.sequence("build: shape", shape, "(32, 32, 3)")
        shape = tuple(checks.integer("build: each side", side, at_least=1) for side in sides)
        seed = checks.seed("build: seed", seed)
        building.build_around_parts(self, shape, seed)
        return self

    def __call__(
        self, batch: Any = None, *more: Any, device: str | Device = "auto", **named: Any
    ) -> Any:
        """Return the output for a batch, or for one sample, exactly as the layers give it.

        Inside a `forward` it takes and returns tensors, and elsewhere NumPy arrays.
        """
        given = [] if batch is None and not more else [batch]
        if current() is not None:
            return tracing.call(self, *given, *more, **named)
        from nbkit.inference import predictor

        if not (more or named or self.input_shape == ()):
            return predictor.forward(self, batch, device)
        given = [to_float(batch)] if isinstance(batch, np.ndarray) else given
        if self.input_shape is None or not self.built:
            return traced(tracing.call)(self, *given, *more, **named)
        return predictor.called(self, [*given, *more], named, device)

    def activations(self, batch: Any, *, device: str | Device = "auto") -> dict[str, np.ndarray]:
        """Return each layer's output for a batch, by its path, and what `forward` has watched.

        A layer that is called again gets the keys "path (2)", "path (3)" and so on.

        Args:
            batch: A batch, or one sample.
            device: Where to compute, as for `Run`.

        Example:
            >>> run.model.activations(np.zeros((5, 16, 16, 3)))["encoder.0"].shape
            (5, 8, 8, 8)
        """
        from nbkit.inference import inspection

        return inspection.activations(self, batch, device)

    def predict(
        self, image: Any, *, axes: str | None = None, device: str | Device = "auto"
    ) -> np.ndarray:
        """Return the output for one image, as a float32 array of (height, width, channels).

        A model of volumes takes an array of (slices, height, width), with or without channels, or a
        file with one stack, and gives (slices, height, width, channels). It also takes one plane.

        A convolutional model takes any size: sides are mirrored up to a multiple of the strides,
        and a large image goes through in tiles that leave no seam. The result is not clipped. It is
        in the units in which `get_images` gives the training targets, or probabilities after
        training with a cross-entropy, and NaN where the image holds no data. A model from
        "classify" resizes the image, and gives a probability for each class. One from "instances"
        gives an int32 label image, which has no axis of channels.

        Args:
            image: An array, a PIL image or a file.
            axes: What the image's axes are, as for `get_images`.
            device: Where to compute, as for `Run`.

        Example:
            >>> run.model.predict(np.zeros((50, 70, 3), np.uint8)).shape
            (50, 70, 3)
        """
        from nbkit.inference import one_image

        return one_image.on_device(self, image, device, axes)

    def restore(
        self,
        source: Any,
        out: PathLike,
        *,
        axes: str | None = None,
        probabilities: bool = False,
        device: str | Device = "auto",
        on: Any = None,
    ) -> Restored:
        """Predict many images, and write the results to a folder.

        Names, axes, calibration and transparency are kept. A name gets a further ending if its
        format cannot hold the result. The values are in the units of the training targets or, if
        the images were their own targets, in each input's. What is returned lists the files that
        were `written`, `skipped` and `failed`, and the sizes of those that were `resized`. A model
        from "classify" writes one table, predictions.csv, or the file `out` if that ends in ".csv".
        One from "instances" writes label images, and beside each a CSV table of its objects.

        A model of planes takes a stack slice by slice. Planes and volumes go block by block, so
        they may be larger than the memory. After an interruption, a new call goes on where it was.

        Args:
            source: Whatever `get_images` takes, or a set. Files are read with their own channels,
                unless the set's mode is "labels".
            out: The folder. A result that is up to date is skipped, a stale one is made again, and
                no other file is replaced.
            axes: What the files' axes are, as for `get_images`. By default a file is read as the
                training files of the same layout were.
            probabilities: Write each class's probability as a float32 channel, in the place of the
                masks. The model must give classes or masks.
            device: Where to compute, as for `Run`. With `on`, it is each worker's.
            on: A cluster, whose workers then share the files and the blocks of large ones. For some
                of its workers, give a session on each. Files are read and written on this machine.

        Example:
            >>> len(run.model.restore(images, "restored").written)
            2
        """
        from nbkit.inference import restore

        workers = None
        if on is not None:
            from nbkit.cluster.executor import WorkerExecutor

            workers = functools.partial(WorkerExecutor, on, self, device)
        return restore.restore(
            self, source, out, device, axes, probabilities=probabilities, workers=workers
        )

    def to_torch(self) -> Any:
        """Return a `torch.nn.Module` that computes what `predict` does, normalisation included.

        It takes and gives batches of floats with the channels first, of any size that the model
        takes. It has this model's `state_dict`, and runs without nbkit. BatchNorm and Dropout stay
        as they are in prediction.

        Example:
            >>> import torch
            >>> model.build((16, 16, 3)).to_torch()(torch.zeros(1, 3, 50, 70)).shape
            torch.Size([1, 3, 50, 70])
        """
        checks.installed("torch", "to_torch")
        from nbkit.interop.torch.export import to_torch

        return to_torch(self)

    def to_onnx(self, path: PathLike) -> None:
        """Write an ONNX file that computes what `to_torch` does, from "input" to "output".

        Args:
            path: The file to write.

        Example:
            >>> model.build((16, 16, 3)).to_onnx("denoiser.onnx")
        """
        checks.installed("onnx", "to_onnx")
        from nbkit.interop.onnx import to_onnx

        to_onnx(self, as_path("path", path))

    def to_bioimageio(
        self,
        path: PathLike,
        *,
        authors: Any = None,
        license: str | None = None,
        name: str | None = None,
        example: Any = None,
    ) -> None:
        """Write a BioImage.IO package, the form in which Fiji, ilastik and napari take models.

        It takes a file's own counts, and gives what `predict` does: probabilities, or values in the
        targets' counts. It has the run's held-out scores, if those are of these very weights, and
        no image, file name or path of yours. Its README says what is left to the tool, such as the
        watershed.

        Args:
            path: The file to write, which ends in ".zip".
            authors: A name or a list of names. An author may also be a dict with a "name" and any
                of "affiliation", "email", "orcid" and "github_user". By default none is named.
            license: An SPDX identifier, such as "CC-BY-4.0". By default no licence is granted.
            name: The name that tools show. By default the file's.
            example: An image to publish, as `predict` takes it. Its middle becomes the cover, the
                sample image and the test tensor. By default those show a simulated image.

        Example:
            >>> run.model.to_bioimageio("denoiser.zip", license="CC-BY-4.0")
        """
        checks.installed("bioimageio", "to_bioimageio", "onnx")
        from nbkit.interop.bioimageio import package

        package.write(self, as_path("path", path), authors, license, name, example)

    def summary(self, shape: Shape | None = None) -> summary.Summary:
        """Return a table of the layers, their output shapes and their parameters.

        Args:
            shape: The shape of one input. By default, the one that the model was built for.

        Example:
            >>> table = model.summary((64, 64, 3))
        """
        return summary.summarise(self if shape is None else copy.deepcopy(self).build(shape))

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()


def build_with_weights(
    model: Layer,
    shape: Shape,
    state: Mapping[str, np.ndarray],
    layer_shapes: Mapping[str, Shape] | None = None,
) -> None:
    """Build a model with stored weights, without first drawing random ones."""
    if layer_shapes is not None:
        building.build(model, building.by_shapes(layer_shapes), None)
    elif type(model).build is Layer.build:
        building.build(model, tuple(shape), None)
    else:
        model.build(shape)
    model.load_state_dict(state)
