"""Run and train sequence models on batches of unequal lengths, with no padding."""

from lodtensor.compiler.cell import Cell, cell
from lodtensor.core.autodiff import grad, value_and_grad, vjp
from lodtensor.core.op import Op
from lodtensor.core.parameter import Parameter, parameter
from lodtensor.core.program import Program
from lodtensor.core.scope import Scope
from lodtensor.core.tensor import LoDTensor
from lodtensor.jit.cpu.threads import get_num_threads, set_num_threads
from lodtensor.ops import index as _index
from lodtensor.ops.dropout import bernoulli, dropout
from lodtensor.ops.elementwise import absolute as abs
from lodtensor.ops.elementwise import (
    clip,
    exp,
    expm1,
    log,
    log1p,
    log_sigmoid,
    maximum,
    minimum,
    power,
    relu,
    sigmoid,
    sign,
    silu,
    softplus,
    sqrt,
    tanh,
    where,
)
from lodtensor.ops.join import concat, split, stack
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.matmul import linear, matmul
from lodtensor.ops.reduce import amax as max
from lodtensor.ops.reduce import amin as min
from lodtensor.ops.reduce import argmax, argmin, logsumexp, mean, sum
from lodtensor.ops.sequence import (
    EmbeddingOp,
    SequenceExpandAsOp,
    SequencePoolOp,
    SequenceScatterOp,
    SequenceSoftmaxOp,
    embedding,
    sequence_expand_as,
    sequence_pool,
    sequence_scatter,
    sequence_softmax,
)
from lodtensor.ops.shape import reshape, transpose
from lodtensor.ops.values import stop_gradient, zeros_like
from lodtensor.ops.recurrent import Link, Memory, RecurrentGradientOp, RecurrentOp
from lodtensor import nn
from lodtensor.compiler.attention import AttentionLSTMOp
from lodtensor.nn.functions import cross_entropy, layer_norm, log_softmax, softmax, squared_error
