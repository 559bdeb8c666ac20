"""Layers, losses and the models made of them."""

from nbkit.nn.gradient_check import check_gradients
from nbkit.nn.layer import Layer
from nbkit.nn.layers.activations import LeakyReLU, ReLU, Sigmoid, Tanh
from nbkit.nn.layers.containers import Parallel, Residual, Sequential
from nbkit.nn.layers.convolution import Conv, ConvTranspose, Dense
from nbkit.nn.layers.rearrange import Flatten, PixelShuffle, Reshape, Upsample
from nbkit.nn.layers.regularizers import BatchNorm, Dropout
from nbkit.nn.losses import Loss
from nbkit.nn.models.autoencoder import Autoencoder
from nbkit.nn.models.encoder_decoder import Decoder, Encoder
from nbkit.nn.parameter import Parameter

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
