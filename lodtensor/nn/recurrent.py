"""The recurrent layers: a step function and the shapes of its weights, nothing else."""

from lodtensor.core.forms import Tree
from lodtensor.nn import cells
from lodtensor.nn.cells import Weights
from lodtensor.nn.module import require_size
from lodtensor.nn.stack import RecurrentLayer, Shapes
from lodtensor.ops.elementwise import activation


class RNN(RecurrentLayer):
    """h = tanh(W x + U h + b), or with relu. Arguments and weights are `torch.nn.RNN`'s."""

    cell = cells.rnn

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *args: Tree,
        **options: Tree,
    ) -> None:
        activation(nonlinearity)
        super().__init__(input_size, hidden_size, num_layers, *args, **options)
        self.nonlinearity = nonlinearity

    @property
    def options(self) -> Weights:
        return super().options | {"nonlinearity": self.nonlinearity}


class LSTM(RecurrentLayer):
    """Long short-term memory, with the arguments, weights and state (h, c) of `torch.nn.LSTM`.

    >>> x = lt.LoDTensor.from_sequences([np.ones((n, 8)) for n in (5, 0, 9)])
    >>> y, (h, c) = LSTM(8, 32, num_layers=2, rng=0)(x)
    >>> y.shape, h.shape
    ((3, None, 32), (2, 3, 32))
    """

    cell, gates, states = cells.lstm, 4, 2

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
        proj_size: int = 0,
        **options: Tree,
    ) -> None:
        self.proj_size = require_size("proj_size", proj_size, least=0)
        sizes = input_size, hidden_size, num_layers
        super().__init__(*sizes, bias, batch_first, dropout, bidirectional, **options)

    @property
    def state_sizes(self) -> tuple[int, ...]:
        return self.proj_size or self.hidden_size, self.hidden_size

    def shapes(self, input_size: int) -> Shapes:
        projection = {"weight_hr": (self.proj_size, self.hidden_size)} if self.proj_size else {}
        return super().shapes(input_size) | projection


class GRU(RecurrentLayer):
    """Gated recurrent units, with the arguments and weights of `torch.nn.GRU`.

    With `reset_after=False`, the reset gate acts on the state before its product.
    """

    gates = 3

    def __init__(self, *args: Tree, reset_after: bool = True, **options: Tree) -> None:
        super().__init__(*args, **options)
        self.reset_after = reset_after

    @property
    def options(self) -> Weights:
        return {"cell": cells.gru if self.reset_after else cells.reset_before_gru}


class PeepholeLSTM(RecurrentLayer):
    """An LSTM whose gates see the cell. `weight_ch` holds the input, forget and output parts."""

    cell, gates, states = cells.peephole_lstm, 4, 2

    def shapes(self, input_size: int) -> Shapes:
        return super().shapes(input_size) | {"weight_ch": (3 * self.hidden_size,)}


class LayerNormGRU(RecurrentLayer):
    """A GRU with layer norm on both products, scaled by `gain_ih` and `gain_hh`."""

    cell, gates = cells.layer_norm_gru, 3

    def shapes(self, input_size: int) -> Shapes:
        rows = (self.gates * self.hidden_size,)
        return super().shapes(input_size) | {"gain_ih": rows, "gain_hh": rows}


class LayerNormLSTM(LayerNormGRU):
    """An LSTM with layer norm on both products and on the cell's output (`gain_c`, `bias_c`)."""

    cell, gates, states = cells.layer_norm_lstm, 4, 2

    def shapes(self, input_size: int) -> Shapes:
        return super().shapes(input_size) | dict.fromkeys(("gain_c", "bias_c"), (self.hidden_size,))


class SLSTM(RecurrentLayer):
    """An LSTM with exponential gates. Its state is (h, c, normaliser, stabiliser)."""

    cell, gates, states = cells.slstm, 4, 4


class MinGRU(RecurrentLayer):
    """h = (1 - z) h + z candidate, where `weight_ih` gives z's logit and then the candidate."""

    cell, gates = cells.min_gru, 2

    def shapes(self, input_size: int) -> Shapes:
        return {name: shape for name, shape in super().shapes(input_size).items() if "ih" in name}


class IndRNN(RNN):
    """h = relu(W x + u * h + b), where `weight_hh` is the vector u."""

    cell = cells.ind_rnn

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "relu",
        *args: Tree,
        **options: Tree,
    ) -> None:
        super().__init__(input_size, hidden_size, num_layers, nonlinearity, *args, **options)

    def shapes(self, input_size: int) -> Shapes:
        size = self.hidden_size
        return {"weight_ih": (size, input_size), "weight_hh": (size,), "bias_ih": (size,)}
