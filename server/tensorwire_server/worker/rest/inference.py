"""The Open Inference Protocol's bodies: JSON, followed by raw tensors if the binary extension is in use."""

import math
import zlib
from typing import Annotated, Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, StrictBool, WithJsonSchema

from tensorwire_server.worker.rest import bodies, models, values
from tensorwire_shared import dtypes
from tensorwire_shared.errors import (
    InvalidArgumentError,
    InvalidTypeError,
    LimitError,
    ProtocolError,
    TensorwireError,
    UnsupportedError,
    brief,
)
from tensorwire_shared.limits import MAX_JSON_BYTES, format_size

VERSION = "1"  # of every model
HEADER_LENGTH = "inference-header-content-length"
_NAMES = {"bool": "BOOL", "float16": "FP16", "bfloat16": "BF16", "float32": "FP32", "float64": "FP64"}
_NAMES |= {name: name.upper() for name in dtypes.BY_NAME if "int" in name}
_DTYPES = {theirs: dtypes.BY_NAME[ours] for ours, theirs in _NAMES.items()}
_Datatype = Annotated[str, WithJsonSchema({"type": "string", "enum": list(_DTYPES)})]


class _Message(models.Body):
    model_config = ConfigDict(extra="ignore")


class InputParameters(models.Body):
    binary_data_size: models.Size | None = None
    content_type: str | None = Field(default=None, description="Some clients send it. It changes nothing.")


class OutputParameters(models.Body):
    binary_data: StrictBool | None = None


class RequestParameters(_Message):
    binary_data_output: StrictBool = False


class RequestInput(_Message):
    name: str
    shape: models.Sizes
    datatype: _Datatype
    parameters: InputParameters = InputParameters()
    data: models.Data = None


class RequestOutput(_Message):
    name: str
    parameters: OutputParameters = OutputParameters()


class InferRequest(_Message):
    model_config = ConfigDict(
        json_schema_extra={
            "examples": [{"inputs": [{"name": "x", "shape": [1, 3], "datatype": "FP32", "data": [1, 2, 3]}]}]
        }
    )
    id: str | None = None
    parameters: RequestParameters = RequestParameters()
    inputs: list[RequestInput]
    outputs: list[RequestOutput] = Field(default=[], description="All of them by default.")


class TensorMetadata(BaseModel):
    name: str
    datatype: _Datatype
    shape: list[int]


class ResponseOutput(TensorMetadata):
    data: models.Data = None


class InferResponse(BaseModel):
    model_name: str
    model_version: str
    id: str | None = None
    outputs: list[ResponseOutput]


class ModelMetadata(BaseModel):
    name: str
    versions: list[str]
    platform: str
    inputs: list[TensorMetadata]
    outputs: list[TensorMetadata]


def metadata(described: dict[str, Any]) -> dict[str, Any]:
    def listed(side: str) -> list[dict[str, Any]]:
        return [
            {"name": name, "datatype": _datatype(name, spec), "shape": [-1 if n is None else n for n in spec["shape"]]}
            for name, spec in described[side].items()
        ]

    about = {"name": described["name"], "versions": [VERSION], "platform": "tensorwire_program"}
    return about | {side: listed(side) for side in ("inputs", "outputs")}


def _datatype(name: str, spec: dict[str, Any]) -> str:
    if spec.get("dtype") not in _NAMES:
        what = spec.get("dtype", "a structured value")
        raise UnsupportedError(f"{name!r} is {what}, which this protocol cannot carry; use /v1/programs")
    return _NAMES[spec["dtype"]]


class Inference(NamedTuple):
    request: InferRequest
    feed: dict[str, Any]

    @property
    def fetch(self) -> list[str] | None:
        return [output.name for output in self.request.outputs] or None

    def is_binary(self, name: str) -> bool:
        own = next((output.parameters.binary_data for output in self.request.outputs if output.name == name), None)
        return self.request.parameters.binary_data_output if own is None else own


def decompressed(body: bytes | bytearray, encoding: str) -> bytes | bytearray:
    if encoding in ("", "identity"):
        return body
    if encoding not in ("gzip", "deflate"):
        raise UnsupportedError(f"Content-Encoding may be gzip or deflate, not {brief(encoding)}")
    stream = zlib.decompressobj(32 + zlib.MAX_WBITS)  # which takes either header
    try:
        plain = stream.decompress(body, MAX_JSON_BYTES + 1)
    except zlib.error as error:
        raise ProtocolError(f"the body is not valid {encoding}: {error}") from None
    if len(plain) > MAX_JSON_BYTES:
        raise LimitError(f"a compressed body may expand to {format_size(MAX_JSON_BYTES)}")
    if not stream.eof:
        raise ProtocolError(f"the body is not valid {encoding}: it is cut short")
    return plain


def parse(body: bytes | bytearray, json_bytes: int | None, inputs: dict[str, Any]) -> Inference:
    """`inputs` describes the program's, for a body that is one raw tensor."""
    if json_bytes is not None and json_bytes > len(body):
        raise ProtocolError(f"Inference-Header-Content-Length is {json_bytes}, and the body has {len(body)} bytes")
    request = (
        _raw_request(len(body), inputs) if json_bytes == 0 else bodies.parse(body[:json_bytes], False, InferRequest)
    )
    rest, feed = memoryview(body)[len(body) if json_bytes is None else json_bytes :], {}
    for given in request.inputs:
        size = given.parameters.binary_data_size
        try:
            if given.name in feed:
                raise InvalidArgumentError("it is given twice")
            feed[given.name] = _array(given, None if size is None else rest[:size])
        except TensorwireError as error:
            raise type(error)(f"the input {brief(given.name)}: {error}") from None
        if size is not None and size > len(rest):
            raise ProtocolError(f"the input {brief(given.name)} has {len(rest)} of its {size} bytes")
        rest = rest[size or 0 :]
    if rest:
        raise ProtocolError(f"{len(rest)} bytes follow the last input's data")
    return Inference(request, feed)


def _array(given: RequestInput, raw: memoryview | None) -> Any:
    if given.datatype not in _DTYPES:
        raise InvalidTypeError(f"the datatype is one of {', '.join(_DTYPES)}, not {brief(given.datatype)}")
    if (raw is None) == (given.data is None):
        raise InvalidArgumentError("it needs either data or the parameter binary_data_size")
    dtype, shape = _DTYPES[given.datatype], tuple(given.shape)
    return values.from_list(given.data, dtype, shape) if raw is None else values.from_bytes(raw, dtype, shape)


def _raw_request(nbytes: int, inputs: dict[str, Any]) -> InferRequest:
    if len(inputs) != 1 or next(iter(inputs.values())).get("shape", []).count(None) > 1:
        raise InvalidArgumentError("a body without JSON suits only a program of one input, with at most one open size")
    ((name, spec),) = inputs.items()
    datatype = _datatype(name, spec)
    row = _DTYPES[datatype].itemsize * math.prod(n for n in spec["shape"] if n)
    shape = [nbytes // row if n is None else n for n in spec["shape"]]
    given = RequestInput(name=name, shape=shape, datatype=datatype, parameters=InputParameters(binary_data_size=nbytes))
    return InferRequest(inputs=[given], parameters=RequestParameters(binary_data_output=True))


def response(name: str, inference: Inference, outputs: dict[str, dict[str, Any]]) -> tuple[bytes, list[Any] | None]:
    """The JSON, and the raw tensors to follow it if any was asked for so. Each output is as `/v1` would give it."""
    listed, raw = [], []
    for key, output in outputs.items():
        entry = {"name": key, "datatype": _datatype(key, output), "shape": output["shape"]}
        if inference.is_binary(key):
            raw.append(output["data"])
            listed.append(entry | {"parameters": {"binary_data_size": len(output["data"])}})
        else:
            listed.append(entry | {"data": output["data"]})
    ids = {} if inference.request.id is None else {"id": inference.request.id}
    document = {"model_name": name, "model_version": VERSION, **ids, "outputs": listed}
    return bodies.encode(document, False)[0], raw or None
