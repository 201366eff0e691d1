"""Run and train sequence models on batches of unequal lengths, with no padding."""

from lodtensor import linalg, nn
from lodtensor.compiler.attention import AttentionLSTMOp
from lodtensor.compiler.cell import Cell, cell
from lodtensor.compiler.compiled import compile
from lodtensor.core.gradients import tree_map
from lodtensor.core.op import Op
from lodtensor.core.parameter import Parameter, parameter
from lodtensor.core.program import Program
from lodtensor.core.scope import Scope
from lodtensor.core.slow import PerformanceWarning
from lodtensor.core.tensor import LoDTensor
from lodtensor.interop.files import export, load, save
from lodtensor.interop.loading import load_model
from lodtensor.interop.quantization import quantize
from lodtensor.jit.cpu.threads import get_num_threads, set_num_threads
from lodtensor.nn.convolution import conv, conv_transpose, sequence_conv
from lodtensor.nn.functions import layer_norm, log_softmax, logsumexp, rms_norm, softmax
from lodtensor.nn.losses import binary_cross_entropy, cross_entropy, squared_error
from lodtensor.ops import methods as _methods
from lodtensor.ops.autodiff import grad, value_and_grad, vjp
from lodtensor.ops.cumulative import cumsum
from lodtensor.ops.custom import custom_vjp
from lodtensor.ops.diagonals import diag, diagonal, eye, trace
from lodtensor.ops.draws import categorical, normal, uniform
from lodtensor.ops.dropout import bernoulli, dropout
from lodtensor.ops.einsum import einsum, outer
from lodtensor.ops.elementwise import (
    ElementwiseOp,
    arctan,
    arctan2,
    ceil,
    clip,
    cos,
    erf,
    exp,
    expm1,
    floor,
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
    rsqrt,
    sigmoid,
    sign,
    silu,
    sin,
    softplus,
    sqrt,
    tan,
    tanh,
    where,
)
from lodtensor.ops.elementwise import absolute as abs
from lodtensor.ops.elementwise import around as round
from lodtensor.ops.join import ConcatOp, SplitOp, concat, split, stack
from lodtensor.ops.levels import lod_reset
from lodtensor.ops.margins import pad
from lodtensor.ops.matmul import MatMulOp, linear, matmul
from lodtensor.ops.picking import one_hot, take_along_axis, top_k
from lodtensor.ops.recurrent import Link, Memory, RecurrentGradientOp, RecurrentOp
from lodtensor.ops.reduce import amax as max
from lodtensor.ops.reduce import amin as min
from lodtensor.ops.reduce import argmax, argmin, mean, prod, std, sum, var
from lodtensor.ops.reduce import every as all
from lodtensor.ops.reduce import some as any
from lodtensor.ops.sequence.attention import SequenceAttentionOp, sequence_attention
from lodtensor.ops.sequence.concat import SequenceConcatOp, sequence_concat
from lodtensor.ops.sequence.crf import CRFDecodeOp, CRFLossOp, crf_decode, crf_loss
from lodtensor.ops.sequence.ctc import CTCLossOp, ctc_loss
from lodtensor.ops.sequence.expand import SequenceExpandOp, sequence_expand
from lodtensor.ops.sequence.lookup import (
    EmbeddingOp,
    SequenceScatterOp,
    embedding,
    sequence_scatter,
)
from lodtensor.ops.sequence.pad import (
    SequenceLengthsOp,
    SequenceMaskOp,
    SequencePadOp,
    SequenceUnpadOp,
    sequence_lengths,
    sequence_mask,
    sequence_pad,
    sequence_unpad,
)
from lodtensor.ops.sequence.pool import (
    SequenceExpandAsOp,
    SequencePoolOp,
    sequence_expand_as,
    sequence_pool,
)
from lodtensor.ops.sequence.rearrange import (
    SequenceReshapeOp,
    SequenceReverseOp,
    SequenceSliceOp,
    sequence_reshape,
    sequence_reverse,
    sequence_slice,
)
from lodtensor.ops.sequence.running import (
    SequenceCumsumOp,
    SequencePositionsOp,
    sequence_cumsum,
    sequence_positions,
)
from lodtensor.ops.sequence.softmax import SequenceSoftmaxOp, sequence_softmax
from lodtensor.ops.sequence.tokens import (
    CTCAlignOp,
    EditDistanceOp,
    SequenceEraseOp,
    ctc_align,
    edit_distance,
    sequence_erase,
)
from lodtensor.ops.sequence.window import (
    RowConvOp,
    SequenceEnumerateOp,
    row_conv,
    sequence_enumerate,
)
from lodtensor.ops.shape import reshape, squeeze, swapaxes, transpose
from lodtensor.ops.values import stop_gradient, zeros_like
