"""DLPack through NumPy, also for the dtypes that NumPy refuses: those pass as unsigned integers, relabelled."""

import ctypes
from typing import Any

import numpy as np

from tensorwire_shared import dtypes
from tensorwire_shared.host_arrays import FLOAT8

# From DLDataTypeCode and DLDeviceType in dlpack.h.
_UINT, _BFLOAT, _CPU = 1, 4, 1
_FLOAT8_NAMES = {
    7: "float8_e3m4",
    8: "float8_e4m3",
    9: "float8_e4m3b11fnuz",
    10: "float8_e4m3fn",
    11: "float8_e4m3fnuz",
    12: "float8_e5m2",
    13: "float8_e5m2fnuz",
    14: "float8_e8m0fnu",
}
_DTYPES = {(_BFLOAT, 16): dtypes.bfloat16} | {(code, 8): FLOAT8[name] for code, name in _FLOAT8_NAMES.items()}


class _Head(ctypes.Structure):
    """A DLTensor as far as its dtype. A DLManagedTensor starts with one."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


class _Versioned(ctypes.Structure):
    """The start of a DLManagedTensorVersioned of major version 1."""

    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("manager", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Head),
    )


_name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _head(capsule: Any) -> Any:
    """It is valid for as long as the capsule is alive and unused."""
    name = _name_of(capsule)
    if name == b"dltensor":
        return _Head.from_address(_pointer_of(capsule, name))
    if name == b"dltensor_versioned":
        managed = _Versioned.from_address(_pointer_of(capsule, name))
        if managed.major == 1:
            return managed.tensor
    raise BufferError("expected an unused DLPack capsule of version 1 or earlier")


def capsule_of(array: Any, **options: Any) -> Any:
    if array.dtype != dtypes.bfloat16:
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _head(capsule).code = _BFLOAT
    return capsule


class _Relabelling:
    """Stands between an exporter and NumPy, and notes the dtype that it hid."""

    def __init__(self, source: Any) -> None:
        self.source = source
        self.hidden: dtypes.DType | None = None

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self.source.__dlpack__(**options)
        head = _head(capsule)
        self.hidden = _DTYPES.get((head.code, head.bits))
        if self.hidden is not None:
            head.code = _UINT
        return capsule


def array_of(source: Any) -> Any:
    on_host = source.__dlpack_device__()[0] == _CPU
    exporter: Any = _Relabelling(source)
    array = np.from_dlpack(exporter, device=None if on_host else "cpu")
    return array if exporter.hidden is None else array.view(exporter.hidden)
