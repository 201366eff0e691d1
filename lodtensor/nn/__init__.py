"""Layers, cells and optimizers."""

from lodtensor.nn import cells
from lodtensor.nn.attention import AttentionLSTM
from lodtensor.nn.basic import CRF, Embedding, LayerNorm, Linear, RMSNorm
from lodtensor.nn.convolution import Conv1d
from lodtensor.nn.feedback import GatedFeedbackLSTM
from lodtensor.nn.mixers import GatedDeltaNet, Mamba, Mamba2, Mixer, MixerState
from lodtensor.nn.module import Module
from lodtensor.nn.multihead import MultiheadAttention
from lodtensor.nn.optimizers import SGD, Adam, AdamW, Optimizer, cosine_schedule
from lodtensor.nn.recurrent import (
    GRU,
    LSTM,
    RNN,
    SLSTM,
    IndRNN,
    LayerNormGRU,
    LayerNormLSTM,
    MinGRU,
    PeepholeLSTM,
)
from lodtensor.nn.stack import RecurrentLayer
