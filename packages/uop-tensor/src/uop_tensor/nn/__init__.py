"""Layers, optimizers, schedules and checkpoints. A model is a plain class that holds layers."""

from uop_tensor.nn.attention import MultiheadAttention
from uop_tensor.nn.checkpoint import load, save
from uop_tensor.nn.convolution import (
    Conv1d,
    Conv2d,
    Conv3d,
    ConvTranspose1d,
    ConvTranspose2d,
    ConvTranspose3d,
)
from uop_tensor.nn.curves import (
    CosineAnnealingLR,
    LambdaLR,
    LinearLR,
    OneCycleLR,
    SequentialLR,
    StepLR,
)
from uop_tensor.nn.layers import Dropout, Embedding, Linear, Sequential
from uop_tensor.nn.mode import eval as eval
from uop_tensor.nn.mode import train
from uop_tensor.nn.norm import (
    BatchNorm1d,
    BatchNorm2d,
    BatchNorm3d,
    GroupNorm,
    InstanceNorm,
    InstanceNorm1d,
    InstanceNorm2d,
    InstanceNorm3d,
    LayerNorm,
    RMSNorm,
)
from uop_tensor.nn.optimizer import Optimizer, clip_grad_norm
from uop_tensor.nn.overview import summary
from uop_tensor.nn.pytorch import load_torch_state_dict
from uop_tensor.nn.quantized import Quantized
from uop_tensor.nn.quantizing import quantize
from uop_tensor.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from uop_tensor.nn.rules import SGD, Adam, AdamW, RMSprop
from uop_tensor.nn.state import CheckpointError, load_state_dict, state_dict
from uop_tensor.nn.walk import named_parameters, parameters
from uop_tensor.nn.weights import Tied

# `eval` is public too. It is not listed, so that `import *` leaves Python's own alone.
__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "SGD",
    "Adam",
    "AdamW",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "CheckpointError",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "CosineAnnealingLR",
    "Dropout",
    "Embedding",
    "GRUCell",
    "GroupNorm",
    "InstanceNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LSTMCell",
    "LambdaLR",
    "LayerNorm",
    "Linear",
    "LinearLR",
    "MultiheadAttention",
    "OneCycleLR",
    "Optimizer",
    "Quantized",
    "RMSNorm",
    "RMSprop",
    "RNNCell",
    "Sequential",
    "SequentialLR",
    "StepLR",
    "Tied",
    "clip_grad_norm",
    "load",
    "load_state_dict",
    "load_torch_state_dict",
    "named_parameters",
    "parameters",
    "quantize",
    "save",
    "state_dict",
    "summary",
    "train",
]
