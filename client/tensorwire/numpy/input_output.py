"""Files, text and buffers on the client. NumPy reads and writes them, and what is numeric goes to the server."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np

from tensorwire.functions.placement import to_numpy
from tensorwire.numpy.conventions import ArrayLike, as_array, refuse, uploaded
from tensorwire.tensor.base import Tensor


def asnumpy(a: ArrayLike) -> Any:
    """A NumPy array of it, as in CuPy."""
    return a.numpy() if isinstance(a, Tensor) else np.asarray(a)


class NpzFile(Mapping[str, Any]):
    """An open .npz file. Each array is uploaded when it is asked for."""

    def __init__(self, opened: Any) -> None:
        self._opened, self.files = opened, opened.files

    def __getitem__(self, name: str) -> Any:
        return uploaded(self._opened[name])

    def __contains__(self, name: object) -> bool:
        return name in self._opened

    def __iter__(self) -> Iterator[str]:
        yield from self.files

    def __len__(self) -> int:
        return len(self.files)

    def close(self) -> None:
        self._opened.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def load(file: Any, mmap_mode: str | None = None, allow_pickle: bool = False, **options: Any) -> Any:
    """An array from a .npy file, or those of a .npz file. `tw.load` also reads files that are on the server."""
    refuse("load", mmap_mode=mmap_mode not in (None, "r", "c"))
    found = np.load(file, mmap_mode, allow_pickle, **options)  # type: ignore[arg-type]
    if isinstance(found, np.lib.npyio.NpzFile):
        return NpzFile(found)
    return uploaded(np.asarray(found) if isinstance(found, np.memmap) else found)


def save(file: Any, arr: ArrayLike, allow_pickle: bool = True) -> None:
    """Write a .npy file."""
    np.save(file, to_numpy(arr), allow_pickle)


def savez(file: Any, *args: ArrayLike, **kwds: Any) -> None:
    """Write a .npz file."""
    np.savez(file, *to_numpy(args), **to_numpy(kwds))


def savez_compressed(file: Any, *args: ArrayLike, **kwds: Any) -> None:
    """Write a compressed .npz file."""
    np.savez_compressed(file, *to_numpy(args), **to_numpy(kwds))


def savetxt(fname: Any, X: ArrayLike, *args: Any, **options: Any) -> None:
    """Write rows of text, as numpy.savetxt."""
    np.savetxt(fname, to_numpy(X), *args, **options)


def loadtxt(fname: Any, *args: Any, **options: Any) -> Any:
    """Read rows of text, as numpy.loadtxt."""
    return uploaded(np.loadtxt(fname, *args, **options))


def genfromtxt(fname: Any, *args: Any, **options: Any) -> Any:
    """Read rows of text with gaps, as numpy.genfromtxt."""
    return uploaded(np.genfromtxt(fname, *args, **options))


def fromfile(file: Any, *args: Any, **options: Any) -> Any:
    """Read raw elements, as numpy.fromfile."""
    return uploaded(np.fromfile(file, *args, **options))


def fromstring(string: Any, *args: Any, **options: Any) -> Any:
    """Read numbers from text, as numpy.fromstring."""
    return uploaded(np.fromstring(string, *args, **options))


def frombuffer(buffer: Any, dtype: Any = float, count: int = -1, offset: int = 0, *, like: Any = None) -> Any:
    """A copy of a buffer's elements."""
    return uploaded(np.frombuffer(buffer, dtype, count, offset))


def fromiter(iter: Any, dtype: Any, count: int = -1, *, like: Any = None) -> Any:
    """A vector of what an iterable gives."""
    items = list(iter if count < 0 else itertools.islice(iter, count))
    if any(isinstance(item, Tensor) for item in items) and len(items) >= count:
        return as_array(items, dtype)
    return uploaded(np.fromiter(items, dtype, count))


def array2string(a: ArrayLike, *args: Any, **options: Any) -> str:
    """The elements as text. It downloads them all."""
    return np.array2string(asnumpy(a), *args, **options)


def array_str(a: ArrayLike, *args: Any, **options: Any) -> str:
    """The elements as `print` shows them. It downloads them all."""
    return np.array_str(asnumpy(a), *args, **options)
