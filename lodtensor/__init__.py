"""Run and train sequence models on batches of unequal lengths, with no padding."""

from lodtensor import nn
from lodtensor.compiler.attention import AttentionLSTMOp
from lodtensor.compiler.cell import Cell, cell
from lodtensor.compiler.compiled import compile
from lodtensor.core.autodiff import grad, value_and_grad, vjp
from lodtensor.core.gradients import tree_map
from lodtensor.core.op import Op
from lodtensor.core.parameter import Parameter, parameter
from lodtensor.core.program import Program
from lodtensor.core.scope import Scope
from lodtensor.core.slow import PerformanceWarning
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.files import export, load, save
from lodtensor.interop.loading import load_model
from lodtensor.jit.cpu.threads import get_num_threads, set_num_threads
from lodtensor.nn.functions import cross_entropy, layer_norm, log_softmax, softmax, squared_error
from lodtensor.ops import index as _index
from lodtensor.ops.dropout import bernoulli, dropout
from lodtensor.ops.elementwise import (
    ElementwiseOp,
    clip,
    erf,
    exp,
    expm1,
    floor_divide,
    gelu,
    log,
    log1p,
    log_sigmoid,
    maximum,
    minimum,
    power,
    relu,
    remainder,
    sigmoid,
    sign,
    silu,
    softplus,
    sqrt,
    tanh,
    where,
)
from lodtensor.ops.elementwise import absolute as abs
from lodtensor.ops.join import ConcatOp, SplitOp, concat, split, stack
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.matmul import MatMulOp, linear, matmul
from lodtensor.ops.recurrent import Link, Memory, RecurrentGradientOp, RecurrentOp
from lodtensor.ops.reduce import amax as max
from lodtensor.ops.reduce import amin as min
from lodtensor.ops.reduce import argmax, argmin, logsumexp, mean, sum
from lodtensor.ops.sequence import (
    CRFDecodeOp,
    CRFLossOp,
    CTCAlignOp,
    CTCLossOp,
    EditDistanceOp,
    EmbeddingOp,
    RowConvOp,
    SequenceConcatOp,
    SequenceEnumerateOp,
    SequenceEraseOp,
    SequenceExpandAsOp,
    SequenceExpandOp,
    SequenceLengthsOp,
    SequenceMaskOp,
    SequencePadOp,
    SequencePoolOp,
    SequenceReshapeOp,
    SequenceReverseOp,
    SequenceScatterOp,
    SequenceSliceOp,
    SequenceSoftmaxOp,
    SequenceUnpadOp,
    crf_decode,
    crf_loss,
    ctc_align,
    ctc_loss,
    edit_distance,
    embedding,
    row_conv,
    sequence_concat,
    sequence_conv,
    sequence_enumerate,
    sequence_erase,
    sequence_expand,
    sequence_expand_as,
    sequence_lengths,
    sequence_mask,
    sequence_pad,
    sequence_pool,
    sequence_reshape,
    sequence_reverse,
    sequence_scatter,
    sequence_slice,
    sequence_softmax,
    sequence_unpad,
)
from lodtensor.ops.shape import reshape, transpose
from lodtensor.ops.values import stop_gradient, zeros_like
