"""Values that are made of several tensors."""

import operator
from collections.abc import Iterable, MutableSequence
from typing import Any, overload

import numpy as np

from tensorwire.tensor import writes
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire.tensor.copies import copies_on, downloaded
from tensorwire.tensor.dispatch import apply, dispatch
from tensorwire.tensor.ops import create, zeros_as
from tensorwire_shared import dtypes
from tensorwire_shared.attributes import OPERAND
from tensorwire_shared.dtypes import DType, uint64
from tensorwire_shared.errors import InvalidArgumentError
from tensorwire_shared.ops.shapes import shapes_agree
from tensorwire_shared.places import Place
from tensorwire_shared.specs import Shape
from tensorwire_shared.structures import check_rows, check_selected_rows


class TensorArray(MutableSequence[Tensor]):
    """A list of tensors, which may differ in shape."""

    def __init__(self, items: Iterable[Any] = ()) -> None:
        self._items = [to_tensor(item) for item in items]

    @classmethod
    def of_parts(cls, items: list[Any]) -> "TensorArray":
        """Wrap the items as they are. A fetched TensorArray holds NumPy arrays."""
        array = cls()
        array._items = items
        return array

    def __len__(self) -> int:
        return len(self._items)

    @overload
    def __getitem__(self, index: int) -> Tensor: ...
    @overload
    def __getitem__(self, index: slice) -> "TensorArray": ...
    def __getitem__(self, index: int | slice) -> "Tensor | TensorArray":
        return self.of_parts(self._items[index]) if isinstance(index, slice) else self._items[index]

    def __setitem__(self, index: Any, item: Any) -> None:
        """Replace an item. Writing at the length appends."""
        if isinstance(index, slice):
            self._items[index] = TensorArray(item)
        elif (position := operator.index(index)) == len(self):
            self.append(item)
        else:
            self._items[position] = to_tensor(item)

    def __delitem__(self, index: int | slice) -> None:
        del self._items[index]

    def insert(self, index: int, value: Any) -> None:
        self._items.insert(index, to_tensor(value))

    def copy_to(self, place: object, blocking: bool = True) -> "TensorArray":
        return self.of_parts(copies_on(place, self._items, blocking))

    def numpy(self) -> list[Any]:
        """Each item as an array, in one round trip."""
        return downloaded(self._items)

    def __repr__(self) -> str:
        return f"TensorArray([{', '.join(f'{item.dtype}{list(item.shape)}' for item in self._items)}])"


class SelectedRows:
    """A tensor of `height` rows that is zero but for `rows`, whose slices are in `value`. Repeated rows add up."""

    __array_ufunc__ = None  # so that a NumPy scalar on the left leaves the operator to this class

    def __init__(self, rows: Any, value: Any, height: int) -> None:
        self.value = to_tensor(value, near=rows if isinstance(rows, Tensor) else None)
        self.height = operator.index(height)
        if self.height < 0:
            raise InvalidArgumentError(f"the height cannot be negative: {height}")
        if not isinstance(rows, Tensor):
            rows = np.asarray(rows, np.int64 if not np.size(rows) else None)
            if rows.dtype.kind in "iu":
                check_rows(rows, self.height)
        self.rows = to_tensor(rows, near=self.value)
        check_selected_rows(self.rows._value.spec.at(self.rows.place and self.value.place), self.value._value.spec)
        if None not in (self.rows.place, self.value.place):
            check_selected_rows(self.rows._value.spec, self.value._value.spec)

    @classmethod
    def of_parts(cls, rows: Any, value: Any, height: int) -> "SelectedRows":
        """Wrap the parts as they are. Fetched SelectedRows hold NumPy arrays."""
        sparse = cls.__new__(cls)
        sparse.rows, sparse.value, sparse.height = rows, value, height
        return sparse

    @property
    def shape(self) -> Shape:
        """The shape of the dense tensor that it stands for."""
        return (self.height, *self.value.shape[1:])

    @property
    def dtype(self) -> DType:
        return self.value.dtype

    @property
    def place(self) -> Place | None:
        return self.value.place

    def with_value(self, value: Tensor) -> "SelectedRows":
        return self.of_parts(self.rows, value, self.height)

    def merge(self) -> "SelectedRows":
        """The same tensor with each row once, in ascending order. This waits, to learn how many there are."""
        rows, _, rank, _ = dispatch("unique_all", [self.rows], {})
        return self.of_parts(rows, self.of_parts(rank, self.value, rows.shape[0]).to_dense(), self.height)

    def to_dense(self) -> Tensor:
        value = to_tensor(self.value)
        return apply(
            "scatter_add",
            create("zeros", None, near=value, shape=self.shape, dtype=value.dtype),
            value,
            self._keys(),
            index=(OPERAND,),
        )

    def add_into(self, target: Tensor) -> Tensor:
        """`target += self`, in time proportional to the rows."""
        value, keys = to_tensor(self._matching(target).value), self._keys()
        if target.dtype in dtypes.HALVES:  # scatter_add would widen the whole table
            target[keys] += self.with_value(value.astype(dtypes.working(value.dtype), copy=False)).row_totals()
            return target
        return writes.update(target, "scatter_add", value, keys, index=(OPERAND,))

    def row_totals(self) -> Tensor:
        """For each entry, the sum of all the entries of its row. Unlike `merge`, this does not wait."""
        slots, value = apply("searchsorted", apply("sort", self.rows), self.rows), to_tensor(self.value)
        return apply("scatter_add", zeros_as(value), value, slots, index=(OPERAND,))[slots]

    def _keys(self) -> Tensor:
        """Unsigned, so that a negative row is out of range instead of counting from the end."""
        return to_tensor(self.rows).astype(uint64, copy=False)

    def copy_to(self, place: object, blocking: bool = True) -> "SelectedRows":
        rows, value = copies_on(place, [self.rows, self.value], blocking)
        return self.of_parts(rows, value, self.height)

    def numpy(self) -> Any:
        """The dense form, as an array."""
        return self.to_dense().numpy()

    def _matching(self, other: Any) -> "SelectedRows":
        if not shapes_agree(self.shape, other.shape):
            raise InvalidArgumentError(
                f"shapes {self.shape} and {other.shape} differ, and SelectedRows do not broadcast"
            )
        return self

    def __add__(self, other: Any) -> Any:
        """Sparse plus sparse is sparse, by joining the rows. Anything else is dense."""
        if not isinstance(other, SelectedRows):
            return self.to_dense() + other
        self._matching(other)
        rows, value = apply("concat", self.rows, other.rows, axis=0), apply("concat", self.value, other.value, axis=0)
        return self.of_parts(rows, value, self.height)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __neg__(self) -> "SelectedRows":
        return self.with_value(-self.value)

    def __mul__(self, factor: Any) -> Any:
        return self.with_value(self.value * factor) if _is_number(factor) else self.to_dense() * factor

    def __truediv__(self, divisor: Any) -> Any:
        return self.with_value(self.value / divisor) if _is_number(divisor) else self.to_dense() / divisor

    __radd__, __rmul__ = __add__, __mul__

    def __repr__(self) -> str:
        return f"SelectedRows({self.rows.shape[0]} rows of {self.dtype}{list(self.shape)})"


def _is_number(x: Any) -> bool:
    return isinstance(x, int | float | complex) or getattr(x, "shape", None) == ()
