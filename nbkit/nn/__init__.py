"""Layers, losses and the models made of them."""

from nbkit.nn.gradient_check import check_gradients
from nbkit.nn.layer import Layer
from nbkit.nn.layers.activations import GELU, Identity, LeakyReLU, ReLU, Sigmoid, SiLU, Tanh
from nbkit.nn.layers.attention import Attention
from nbkit.nn.layers.containers import Parallel, Residual, Sequential
from nbkit.nn.layers.convolution import Conv, ConvTranspose, Dense
from nbkit.nn.layers.dropout import Dropout
from nbkit.nn.layers.embedding import Embedding
from nbkit.nn.layers.normalization import BatchNorm, GroupNorm, LayerNorm
from nbkit.nn.layers.pooling import AvgPool, GlobalAvgPool, MaxPool
from nbkit.nn.layers.rearrange import Flatten, PixelShuffle, Reshape, Upsample
from nbkit.nn.losses import ColourPrior, Loss
from nbkit.nn.models.autoencoder import Autoencoder
from nbkit.nn.models.cycle_spinning import CycleSpinning
from nbkit.nn.models.encoder_decoder import Decoder, Encoder
from nbkit.nn.models.unet import UNet
from nbkit.nn.module import Module
from nbkit.nn.parameter import Parameter

__all__ = [
    "GELU",
    "Attention",
    "Autoencoder",
    "AvgPool",
    "BatchNorm",
    "ColourPrior",
    "Conv",
    "ConvTranspose",
    "CycleSpinning",
    "Decoder",
    "Dense",
    "Dropout",
    "Embedding",
    "Encoder",
    "Flatten",
    "GlobalAvgPool",
    "GroupNorm",
    "Identity",
    "Layer",
    "LayerNorm",
    "LeakyReLU",
    "Loss",
    "MaxPool",
    "Module",
    "Parallel",
    "Parameter",
    "PixelShuffle",
    "ReLU",
    "Reshape",
    "Residual",
    "Sequential",
    "SiLU",
    "Sigmoid",
    "Tanh",
    "UNet",
    "Upsample",
    "check_gradients",
]
