"""Our recurrences as PyTorch modules, and PyTorch's ragged containers. This imports torch."""

from lodtensor.interop.extras import require

require("torch", "torch")

from lodtensor.interop.torch.cell import Recurrent  # noqa: E402
from lodtensor.interop.torch.data import (  # noqa: E402
    from_jagged,
    from_packed,
    to_jagged,
    to_packed,
)
from lodtensor.interop.torch.layers import GRU, LSTM, RNN  # noqa: E402
from lodtensor.interop.torch.mamba import selective_scan_fn  # noqa: E402
