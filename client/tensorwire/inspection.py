"""The array API's inspection namespace."""

from typing import Any

from tensorwire.core.current import current_session
from tensorwire.functions.data_types import isdtype
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType
from tensorwire_shared.limits import MAX_RANK
from tensorwire_shared.places import Place


class Info:
    def capabilities(self) -> dict[str, Any]:
        """The optional features. Masks and data-dependent shapes wait for the server, and a program refuses them."""
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": MAX_RANK}

    def default_device(self) -> Place:
        """The current session's first place."""
        return current_session().places[0]

    def devices(self) -> tuple[Place, ...]:
        """The current session's places."""
        return tuple(current_session().places)

    def default_dtypes(self, *, device: object = None) -> dict[str, DType]:
        """The default dtypes, which are NumPy's on every place."""
        return {
            "real floating": dtypes.float64,
            "complex floating": dtypes.complex128,
            "integral": dtypes.int64,
            "indexing": dtypes.int64,
        }

    def dtypes(self, *, device: object = None, kind: Any = None) -> dict[str, DType]:
        """The standard's dtypes of a kind, by name. It does not list float16 and bfloat16."""
        standard = {name: dtype for name, dtype in dtypes.BY_NAME.items() if dtype not in dtypes.HALVES}
        return {name: dtype for name, dtype in standard.items() if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """What this namespace supports."""
    return Info()
