"""Where a tensor lives, and what its axes mean."""

import enum
import re
from collections.abc import Collection

from tensorwire_shared.errors import InvalidArgumentError, brief


class Place(str):
    """`cpu`, `cpu:N`, `gpu:N` or `cluster`. Case is ignored; `gpu` and `cuda:N` are other spellings."""

    __slots__ = ()

    def __new__(cls, name: object = "cpu") -> "Place":
        if type(name) is cls:
            return name
        found = isinstance(name, str) and re.fullmatch(
            r"(cpu|gpu|cuda)(?::([0-9]{1,4}))?|cluster", name.strip().lower()
        )
        if not found:
            raise InvalidArgumentError(f"{brief(name)} is not a place; write cpu, cpu:N, gpu:N or cluster")
        index = int(found[2] or 0)
        if found[1] == "cpu":
            return super().__new__(cls, f"cpu:{index}" if index else "cpu")
        return super().__new__(cls, f"gpu:{index}" if found[1] else "cluster")

    @property
    def kind(self) -> str:
        return self.partition(":")[0]

    @property
    def ordinal(self) -> int:
        return int(self.partition(":")[2] or 0)

    def __repr__(self) -> str:
        return f"Place({str(self)!r})"


CPU = Place("cpu")


def missing_place(place: Place, served: Collection[Place], gpu_problem: str | None) -> InvalidArgumentError:
    cause = f" ({gpu_problem})" if gpu_problem and place.kind == "gpu" else ""
    return InvalidArgumentError(f"the server has no place {place}{cause}; its places are {', '.join(served)}")


class Layout(enum.StrEnum):
    """The order of an image batch's axes."""

    NCHW = "NCHW"
    NHWC = "NHWC"

    @classmethod
    def _missing_(cls, value: object) -> "Layout":
        if isinstance(value, str) and value.upper() in cls.__members__:
            return cls[value.upper()]
        raise InvalidArgumentError(f"{brief(value)} is not a layout; write NCHW or NHWC")
