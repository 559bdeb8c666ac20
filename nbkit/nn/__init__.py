"""Layers, losses and the models made of them."""

from nbkit.nn.activations import LeakyReLU, ReLU, Sigmoid, Tanh
from nbkit.nn.autoencoder import Autoencoder
from nbkit.nn.containers import Parallel, Residual, Sequential
from nbkit.nn.convolution import Conv, ConvTranspose, Dense
from nbkit.nn.gradient_check import check_gradients
from nbkit.nn.halves import Decoder, Encoder
from nbkit.nn.layer import Layer
from nbkit.nn.losses import Loss
from nbkit.nn.parameter import Parameter
from nbkit.nn.rearrange import Flatten, PixelShuffle, Reshape, Upsample
from nbkit.nn.regularizers import BatchNorm, Dropout

__all__ = [
    "Autoencoder",
    "BatchNorm",
    "Conv",
    "ConvTranspose",
    "Decoder",
    "Dense",
    "Dropout",
    "Encoder",
    "Flatten",
    "Layer",
    "LeakyReLU",
    "Loss",
    "Parallel",
    "Parameter",
    "PixelShuffle",
    "ReLU",
    "Reshape",
    "Residual",
    "Sequential",
    "Sigmoid",
    "Tanh",
    "Upsample",
    "check_gradients",
]
