"""The text classifier behind the published IMDB reference (Izmailov et al. 2021)."""

from collections import OrderedDict

import torch
from torch import Tensor, nn
from torch.nn import functional

from bdlrun.errors import UsageError

# The widths of the convolution and of the max pool, as in the published network.
_KERNEL = 5
_POOL = 4


class Lstm(nn.Module):
    """Maps `[rows, features, steps]` to the last hidden state, `[rows, units]`.

    `nn.LSTM` does not run under `vmap`, and its second bias vector would double the prior
    variance of the bias. The gates are in its order, though: input, forget, cell, output.
    """

    forget_offset = 1.0

    def __init__(self, features: int, units: int) -> None:
        super().__init__()
        self.features, self.units = features, units
        fan_in = features + units
        self.weight = nn.Parameter(torch.randn(4 * units, fan_in) / fan_in**0.5)
        self.bias = nn.Parameter(torch.zeros(4 * units))

    def forward(self, sequences: Tensor) -> Tensor:
        input_weight, state_weight = self.weight.split([self.features, self.units], dim=1)
        from_inputs = functional.linear(sequences.permute(2, 0, 1), input_weight, self.bias)
        hidden = cell = from_inputs.new_zeros(sequences.shape[0], self.units)
        for from_input in from_inputs.unbind():
            gates = from_input + functional.linear(hidden, state_weight)
            input_gate, forget_gate, candidate, output_gate = gates.chunk(4, dim=1)
            kept = torch.sigmoid(forget_gate + self.forget_offset) * cell
            cell = kept + torch.sigmoid(input_gate) * torch.tanh(candidate)
            hidden = torch.sigmoid(output_gate) * torch.tanh(cell)
        return hidden


class WindowConv1d(nn.Conv1d):
    """On a GPU this is one matrix product, which batches over members better than cuDNN does."""

    def forward(self, sequences: Tensor) -> Tensor:
        if sequences.is_cpu:
            return super().forward(sequences)
        steps, (kernel,) = sequences.transpose(1, 2), self.kernel_size
        length = steps.shape[1] - kernel + 1
        windows = torch.cat([steps[:, first : first + length] for first in range(kernel)], -1)
        weight = self.weight.transpose(1, 2).flatten(1)
        return functional.linear(windows, weight, self.bias).transpose(1, 2)


class StepsLast(nn.Module):
    def forward(self, sequences: Tensor) -> Tensor:
        return sequences.transpose(1, 2)


class CnnLstm(nn.Sequential):
    # On a CPU its time goes to library calls, which gain nothing from compiling.
    eager_on_cpu = True


def cnn_lstm(length: int, vocabulary_size: int, outputs: int) -> nn.Sequential:
    shortest = _KERNEL + _POOL - 1
    if length < shortest:
        raise UsageError(
            f"model=cnn_lstm needs at least {shortest} tokens a row, and these rows have "
            f"{length}. Pad them in front with zeros."
        )
    return CnnLstm(
        OrderedDict(
            embedding=nn.Embedding(vocabulary_size, 128),
            steps_last=StepsLast(),
            conv=WindowConv1d(128, 64, _KERNEL),
            conv_relu=nn.ReLU(),
            pool=nn.MaxPool1d(_POOL),
            lstm=Lstm(64, 128),
            output=nn.Linear(128, outputs),
        )
    )
