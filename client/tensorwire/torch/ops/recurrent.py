"""One step of an LSTM or a GRU, after its products. What the backward pass needs is kept side by side in one tensor."""

from typing import Any

import torch
from torch import Tensor

from tensorwire.torch.table import translates


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


@translates("_thnn_fused_lstm_cell")
def _lstm(
    from_input: Tensor, from_hidden: Tensor, cell: Tensor, input_bias: Any = None, hidden_bias: Any = None
) -> Any:
    admit, keep, new, show = (_biased(from_input, input_bias) + _biased(from_hidden, hidden_bias)).chunk(4, 1)
    admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    cell = keep * cell + admit * new
    return show * cell.tanh(), cell, torch.cat([admit, keep, new, show], 1)


@translates("_thnn_fused_lstm_cell_backward_impl")
def _lstm_backward(for_hidden: Any, for_cell: Any, old: Tensor, cell: Tensor, kept: Tensor, has_bias: bool) -> Any:
    (admit, keep, new, show), shown = kept.chunk(4, 1), cell.tanh()
    for_hidden = torch.zeros_like(cell) if for_hidden is None else for_hidden
    g = _biased(for_hidden * show * (1 - shown * shown), for_cell)
    parts = g * new * admit * (1 - admit), g * old * keep * (1 - keep), g * admit * (1 - new * new)
    gates = torch.cat([*parts, for_hidden * shown * show * (1 - show)], 1)
    return gates, g * keep, gates.sum(0) if has_bias else None


@translates("_thnn_fused_gru_cell")
def _gru(from_input: Tensor, from_hidden: Tensor, old: Tensor, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    first, second = _biased(from_input, input_bias).chunk(3, 1), _biased(from_hidden, hidden_bias).chunk(3, 1)
    reset, keep = (first[0] + second[0]).sigmoid(), (first[1] + second[1]).sigmoid()
    new = (first[2] + reset * second[2]).tanh()
    return new + keep * (old - new), torch.cat([reset, keep, new, old, second[2]], 1)


@translates("_thnn_fused_gru_cell_backward")
def _gru_backward(g: Tensor, kept: Tensor, has_bias: bool) -> Any:
    reset, keep, new, old, offered = kept.chunk(5, 1)
    for_new = g * (1 - keep) * (1 - new * new)
    gates = for_new * offered * reset * (1 - reset), g * (old - new) * keep * (1 - keep)
    for_input, for_hidden = torch.cat([*gates, for_new], 1), torch.cat([*gates, for_new * reset], 1)
    return for_input, for_hidden, g * keep, *(each.sum(0) if has_bias else None for each in (for_input, for_hidden))
