"""Layers, losses and the models made of them."""

from nbkit.nn.activations import LeakyReLU, ReLU, Sigmoid, Tanh
from nbkit.nn.autoencoder import Autoencoder, Decoder, Encoder
from nbkit.nn.containers import Sequential
from nbkit.nn.convolution import Conv, ConvTranspose, Dense
from nbkit.nn.layer import Layer
from nbkit.nn.losses import L1, MSE, Loss
from nbkit.nn.parameter import Parameter
from nbkit.nn.rearrange import PixelShuffle

__all__ = [
    "L1",
    "MSE",
    "Autoencoder",
    "Conv",
    "ConvTranspose",
    "Decoder",
    "Dense",
    "Encoder",
    "Layer",
    "LeakyReLU",
    "Loss",
    "Parameter",
    "PixelShuffle",
    "ReLU",
    "Sequential",
    "Sigmoid",
    "Tanh",
]
