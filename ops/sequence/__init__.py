"""Ops that work along sequences, one file for each family."""

from lodtensor.ops.sequence.lookup import (
    EmbeddingGradientOp,
    EmbeddingOp,
    SequenceScatterGradientOp,
    SequenceScatterOp,
    embedding,
    sequence_scatter,
)
from lodtensor.ops.sequence.pool import (
    SequenceExpandAsOp,
    SequenceExtremeGradientOp,
    SequencePoolOp,
    sequence_expand_as,
    sequence_pool,
)
from lodtensor.ops.sequence.softmax import (
    SequenceSoftmaxGradientOp,
    SequenceSoftmaxOp,
    sequence_softmax,
)
