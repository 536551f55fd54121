"""The kinds of value: a plain tensor, or a structure that is made of plain tensors."""

from typing import Any

from tensorwire_shared.calls import common_place
from tensorwire_shared.errors import InvalidArgumentError, InvalidIndexError
from tensorwire_shared.ops.shapes import agree, check_kind, check_rank
from tensorwire_shared.specs import Spec

DENSE, TENSOR_ARRAY, SELECTED_ROWS = "tensor", "TensorArray", "SelectedRows"


def check_selected_rows(rows: Spec, value: Spec) -> None:
    check_kind(rows, "iu", "the rows")
    check_rank(rows, 1, 1, "the rows")
    check_rank(value, 1, what="the value")
    common_place([rows, value])
    if not agree(rows.shape[0], value.shape[0]):
        raise InvalidArgumentError(f"there are {rows.shape[0]} rows, but the value has {value.shape[0]}")


def check_rows(rows: Any, height: int) -> None:
    for row in (int(rows.min()), int(rows.max())) if rows.size else ():
        if not 0 <= row < height:
            raise InvalidIndexError(f"row {row} is out of range for the height {height}")
