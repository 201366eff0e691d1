"""Ops that work along sequences, one file for each family."""

from lodtensor.ops.sequence.concat import (
    SequenceConcatGradientOp,
    SequenceConcatOp,
    sequence_concat,
)
from lodtensor.ops.sequence.crf import (
    CRFDecodeOp,
    CRFLossGradientOp,
    CRFLossOp,
    crf_decode,
    crf_loss,
)
from lodtensor.ops.sequence.ctc import CTCLossGradientOp, CTCLossOp, ctc_loss
from lodtensor.ops.sequence.expand import (
    SequenceExpandGradientOp,
    SequenceExpandOp,
    sequence_expand,
)
from lodtensor.ops.sequence.lookup import (
    EmbeddingGradientOp,
    EmbeddingOp,
    SequenceScatterGradientOp,
    SequenceScatterOp,
    embedding,
    sequence_scatter,
)
from lodtensor.ops.sequence.pad import (
    SequenceLengthsOp,
    SequenceMaskOp,
    SequencePadOp,
    SequenceUnpadGradientOp,
    SequenceUnpadOp,
    sequence_lengths,
    sequence_mask,
    sequence_pad,
    sequence_unpad,
)
from lodtensor.ops.sequence.pool import (
    SequenceExpandAsOp,
    SequenceExtremeGradientOp,
    SequencePoolOp,
    sequence_expand_as,
    sequence_pool,
)
from lodtensor.ops.sequence.rearrange import (
    SequenceReshapeOp,
    SequenceReverseOp,
    SequenceSliceGradientOp,
    SequenceSliceOp,
    sequence_reshape,
    sequence_reverse,
    sequence_slice,
)
from lodtensor.ops.sequence.softmax import (
    SequenceSoftmaxGradientOp,
    SequenceSoftmaxOp,
    sequence_softmax,
)
from lodtensor.ops.sequence.tokens import (
    CTCAlignOp,
    EditDistanceOp,
    SequenceEraseOp,
    ctc_align,
    edit_distance,
    sequence_erase,
)
from lodtensor.ops.sequence.window import (
    RowConvGradientOp,
    RowConvOp,
    SequenceEnumerateGradientOp,
    SequenceEnumerateOp,
    row_conv,
    sequence_conv,
    sequence_enumerate,
)
