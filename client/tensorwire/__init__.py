"""Tensorwire: write array code here; the tensors live, and the kernels run, on a server."""

from math import e, inf, nan, pi
from typing import TYPE_CHECKING

from tensorwire import fft, linalg, nn, optim, random, static
from tensorwire import methods as methods
from tensorwire.autograd.function import Function
from tensorwire.autograd.functional import grad, value_and_grad
from tensorwire.core.current import connect, current_session, synchronize
from tensorwire.core.session import Session
from tensorwire.files import load, save
from tensorwire.functions import counting as _counting  # noqa: F401  # for its gradients
from tensorwire.functions.arithmetic import (
    abs,
    add,
    ceil,
    clip,
    conj,
    copysign,
    divide,
    floor,
    floor_divide,
    imag,
    maximum,
    minimum,
    multiply,
    negative,
    nextafter,
    positive,
    pow,
    real,
    reciprocal,
    remainder,
    round,
    sign,
    square,
    subtract,
    trunc,
)
from tensorwire.functions.creation import (
    arange,
    asarray,
    empty,
    empty_like,
    eye,
    from_dlpack,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    tril,
    triu,
    zeros,
    zeros_like,
)
from tensorwire.functions.data_types import astype, can_cast, finfo, iinfo, isdtype, result_type
from tensorwire.functions.einstein import einsum
from tensorwire.functions.indexing import scatter_add, take, take_along_axis
from tensorwire.functions.linear_algebra import dot, matmul, matrix_transpose, tensordot, vecdot
from tensorwire.functions.logic import (
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    equal,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    not_equal,
    signbit,
    where,
)
from tensorwire.functions.manipulation import (
    broadcast_arrays,
    broadcast_shapes,
    broadcast_to,
    concat,
    expand_dims,
    flip,
    meshgrid,
    moveaxis,
    pad,
    permute_dims,
    repeat,
    reshape,
    roll,
    squeeze,
    stack,
    swapaxes,
    tile,
    unstack,
)
from tensorwire.functions.placement import assign, copy_to, increment, to_layout, to_numpy
from tensorwire.functions.searching import (
    argmax,
    argmin,
    argsort,
    count_nonzero,
    isin,
    nonzero,
    searchsorted,
    sort,
    top_k,
    unique_all,
    unique_counts,
    unique_inverse,
    unique_values,
)
from tensorwire.functions.statistical import (
    all,
    any,
    cumulative_prod,
    cumulative_sum,
    diff,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from tensorwire.functions.transcendental import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    hypot,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
)
from tensorwire.inspection import __array_namespace_info__
from tensorwire.missing import missing_from
from tensorwire.profiling import profile
from tensorwire.publishing import lookup, publish, published, unpublish
from tensorwire.structured import SelectedRows, TensorArray
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import device_guard, enable_grad, no_grad
from tensorwire.tracing.jacobian import hessian, jacobian
from tensorwire.tracing.jit import jit
from tensorwire.tracing.scan import scan
from tensorwire.tracing.vmap import vmap
from tensorwire_shared import __version__
from tensorwire_shared.attributes import Attribute, AttrKind
from tensorwire_shared.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from tensorwire_shared.dtypes import bool_ as bool
from tensorwire_shared.errors import (
    AuthenticationError,
    AxisError,
    CancelledError,
    DiskError,
    ForbiddenError,
    GradientError,
    InvalidArgumentError,
    InvalidIndexError,
    InvalidTypeError,
    KernelError,
    LimitError,
    LinAlgError,
    MissingFileError,
    NotFoundError,
    OutOfMemoryError,
    OutOfRangeError,
    ProgramError,
    ProtocolError,
    SessionLostError,
    TensorwireError,
    UnavailableError,
    UnsupportedError,
)
from tensorwire_shared.places import Layout, Place
from tensorwire_shared.scalar import Scalar

__array_api_version__ = "2025.12"
newaxis = None
if not TYPE_CHECKING:  # or every misspelt name would pass
    __getattr__ = missing_from(__name__)
    for _module in fft, linalg, random:
        _module.__getattr__ = missing_from(_module.__name__)

__all__ = [
    "AttrKind", "Attribute", "AuthenticationError", "AxisError", "CancelledError", "DiskError",
    "MissingFileError", "ForbiddenError", "Function",
    "GradientError", "InvalidArgumentError", "InvalidIndexError", "InvalidTypeError", "KernelError", "Layout",
    "LimitError", "LinAlgError", "NotFoundError", "OutOfMemoryError", "OutOfRangeError", "Place", "ProgramError",
    "ProtocolError", "Scalar", "SelectedRows", "Session", "SessionLostError", "Tensor", "TensorArray",
    "TensorwireError", "UnavailableError", "UnsupportedError", "__array_api_version__", "__array_namespace_info__",
    "__version__", "abs", "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "asarray",
    "asin", "asinh", "assign", "astype", "atan", "atan2", "atanh", "bfloat16", "bitwise_and", "bitwise_invert",
    "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool", "broadcast_arrays",
    "broadcast_shapes", "broadcast_to", "can_cast", "ceil", "clip", "complex128", "complex64", "concat", "conj",
    "connect", "copy_to", "copysign", "cos", "cosh", "count_nonzero", "cumulative_prod", "cumulative_sum",
    "current_session", "device_guard", "diff", "divide", "dot", "e", "einsum", "empty", "empty_like", "enable_grad",
    "equal", "erf", "exp", "expand_dims", "expm1", "eye", "fft", "finfo", "flip", "float16", "float32", "float64",
    "floor", "floor_divide", "from_dlpack", "full", "full_like", "grad", "greater", "greater_equal", "hypot", "iinfo",
    "imag", "increment", "inf", "int16", "int32", "int64", "int8", "isdtype", "isfinite", "isin", "isinf", "isnan",
    "less", "less_equal", "linalg", "linspace", "load", "log", "log10", "log1p", "log2", "logaddexp", "logical_and",
    "logical_not", "logical_or", "logical_xor", "matmul", "matrix_transpose", "max", "maximum", "mean", "meshgrid",
    "min", "minimum", "moveaxis", "multiply", "nan", "negative", "newaxis", "nextafter", "nn", "no_grad", "nonzero",
    "not_equal", "ones", "ones_like", "optim", "pad", "permute_dims", "pi", "positive", "pow", "prod", "random", "real",
    "reciprocal", "remainder", "repeat", "reshape", "result_type", "roll", "round", "save", "scatter_add",
    "searchsorted", "sign", "signbit", "sin", "sinh", "sort", "sqrt", "square", "squeeze", "stack", "static", "std",
    "subtract", "sum", "swapaxes", "synchronize", "take", "take_along_axis", "tan", "tanh", "tensordot", "tile",
    "to_layout", "to_numpy", "top_k", "tril", "triu", "trunc", "uint16", "uint32", "uint64", "uint8", "unique_all",
    "unique_counts", "unique_inverse", "unique_values", "unstack", "value_and_grad", "var", "vecdot", "where", "zeros",
    "zeros_like", "jit", "profile", "lookup", "publish", "published", "unpublish", "vmap", "scan", "jacobian",
    "hessian",
]  # fmt: skip
