"""The bodies of the HTTP API. They validate requests, and are its OpenAPI schemas."""

from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Discriminator,
    Field,
    StrictBool,
    StrictFloat,
    StrictInt,
    Tag,
    WithJsonSchema,
    model_validator,
)

from tensorwire_server.worker.rest.bodies import JSON
from tensorwire_server.worker.rest.values import number, whole
from tensorwire_shared import dtypes
from tensorwire_shared.errors import NotFoundError, brief
from tensorwire_shared.limits import MAX_RANK
from tensorwire_shared.wire import MSGPACK

DTypeName = Annotated[str, WithJsonSchema({"type": "string", "enum": list(dtypes.BY_NAME)})]
_NotFinite = Literal["NaN", "Infinity", "-Infinity"]
PlaceName = Annotated[str, Field(examples=["cpu", "gpu:0"])]
Size = Annotated[StrictInt, Field(ge=0, lt=1 << 63), BeforeValidator(whole)]
Sizes = Annotated[list[Size], Field(max_length=MAX_RANK)]
Data = Annotated[
    Any,
    WithJsonSchema({"anyOf": [{"type": "array", "items": {}}, {"type": ["number", "string", "boolean"]}]}),
    Field(
        description="In msgpack, the raw bytes: little-endian, in C order. In JSON, a flat or nested list, with "
        '"NaN", "Infinity" and "-Infinity" as strings and a complex number as [real, imag].'
    ),
]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        """Many languages write a field that was never set as null."""
        return {key: value for key, value in given.items() if value is not None} if isinstance(given, dict) else given


class Inline(Body):
    @model_validator(mode="before")
    @classmethod
    def _without_id(cls, given: Any) -> Any:
        """A download has both an id and data. The data counts: it may have been edited, or be another session's."""
        return {key: value for key, value in given.items() if key != "id"} if isinstance(given, dict) else given


class Tensor(Inline):
    """A tensor given inline. Without a dtype or shape, the data decides."""

    model_config = ConfigDict(
        json_schema_extra={"examples": [{"dtype": "float32", "shape": [2, 2], "data": [1, 2, 3, 4]}]}
    )
    data: Data
    dtype: DTypeName | None = None
    shape: Sizes | None = None
    place: PlaceName | None = None
    layout: str = Field(default="NCHW", json_schema_extra={"enum": ["NCHW", "NHWC"]})


class Reference(BaseModel):
    """A value that the session holds. Other fields are ignored unless they hold data, so a reply can be sent back."""

    id: str


def _has_data(value: dict[str, Any]) -> bool:
    items = value.get("items")
    parts = [value, value.get("value"), *(items if isinstance(items, list | tuple) else ())]
    return any(isinstance(part, dict) and part.get("data") is not None for part in parts)


def _shape_of(value: Any) -> str | None:
    if isinstance(value, dict):
        if value.get("id") is not None and not _has_data(value):
            return "reference"
        forms = {"items": "tensor array", "rows": "selected rows"}
        return next((form for key, form in forms.items() if value.get(key) is not None), "tensor")
    if isinstance(value, list | tuple):
        return "list"
    return "number" if isinstance(number(value), int | float) else None


_Inline = Annotated[Tensor, Tag("tensor")] | Annotated[list[Any], Tag("list")]
_Dense = _Inline | Annotated[Reference, Tag("reference")]
Part = Annotated[
    _Dense,
    Discriminator(_shape_of, custom_error_type="part", custom_error_message="expected a tensor, a list or an id"),
]


class TensorArray(Inline):
    """A list of tensors, which may differ in shape."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"items": [[1, 2, 3], {"data": [[0.5]]}]}]})
    items: list[Part]


class SelectedRows(Inline):
    """A tensor of `height` rows that is zero but for those listed. Repeated rows add up."""

    model_config = ConfigDict(json_schema_extra={"examples": [{"rows": [7], "value": [[0.5, 1.5]], "height": 10}]})
    rows: Part
    value: Part
    height: Size


Input = Annotated[
    _Dense
    | Annotated[TensorArray, Tag("tensor array")]
    | Annotated[SelectedRows, Tag("selected rows")]
    | Annotated[StrictBool | StrictInt | StrictFloat | _NotFinite, BeforeValidator(number), Tag("number")],
    Discriminator(
        _shape_of,
        custom_error_type="input",
        custom_error_message='expected a tensor, a list, {"id": ...}, a number, "NaN", "Infinity" or "-Infinity"',
    ),
]


class OpRequest(Body):
    model_config = ConfigDict(
        json_schema_extra={"examples": [{"inputs": [{"dtype": "float32", "shape": [3], "data": [1, 2, 3]}, 10]}]}
    )
    inputs: list[Input] = []
    attrs: dict[str, Any] = Field({}, description="As GET /v1/ops lists them.")
    place: PlaceName | None = Field(None, description="Where the op runs, and so where inline inputs go.")


class CopyRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"place": "cpu", "blocking": True}]})
    place: PlaceName
    blocking: StrictBool = True


class SessionRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"mode": "rest"}]})
    mode: Literal["rest", "batches"] = "rest"
    protocol: StrictInt | None = Field(None, description="The client's protocol version, to be checked.")
    label: str = Field("", max_length=200, description="Shown in lists of sessions.")


class CancelRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"through": 41}]})
    through: Annotated[StrictInt, Field(description="Cancel every op and query whose id is at most this.")]


class RunRequest(Body):
    model_config = ConfigDict(json_schema_extra={"examples": [{"feed": {"x": [[1, 2, 3]]}, "fetch": ["y"]}]})
    feed: dict[str, Input] = {}
    fetch: list[str] | None = Field(None, description="Names of outputs; all of them by default.")
    place: PlaceName | None = None


class TensorReply(BaseModel):
    id: str | None = Field(None, description="Present when the server keeps the tensor.")
    dtype: DTypeName
    shape: list[int]
    place: PlaceName
    layout: Literal["NCHW", "NHWC"]
    data: Data = None


class TensorArrayReply(BaseModel):
    id: str | None = None
    items: list[TensorReply]


class SelectedRowsReply(BaseModel):
    id: str | None = None
    rows: TensorReply
    value: TensorReply
    height: int


ValueReply = TensorReply | TensorArrayReply | SelectedRowsReply


class OpReply(BaseModel):
    outputs: list[ValueReply]


class Declared(BaseModel):
    """A tensor's dtype and shape, with null for a size that is open; or the parts of a structured value."""

    dtype: str | None = None
    shape: list[int | None] | None = None
    sizes: list[int | str | None] | None = Field(None, description="The shape with its named sizes, if it has any.")
    items: list["Declared"] | None = None
    rows: "Declared | None" = None
    value: "Declared | None" = None
    height: int | None = None


class ProgramReply(BaseModel):
    name: str
    shared: bool
    batch: str | None
    inputs: dict[str, Declared]
    outputs: dict[str, Declared]


class ProgramList(BaseModel):
    programs: list[str]


class RunReply(BaseModel):
    outputs: dict[str, ValueReply]


def missing_program(name: str, loss: str | None = None) -> NotFoundError:
    return NotFoundError(
        f"there is no program named {brief(name)}" + f"; earlier ones were lost when {loss}" * bool(loss)
    )


class FileEntry(BaseModel):
    name: str
    is_folder: bool
    bytes: int
    modified: float = Field(description="Seconds since 1970.")


class FileList(BaseModel):
    entries: list[FileEntry]
    unreadable: list[str] = Field(description="Broken links, and names that no path can spell, with escapes.")
    more: bool = Field(description="If true, ask again with the last name as `after`.")
    used: int = Field(description="The bytes of this user's files and stored programs.")
    limit: int | None


class UploadReply(BaseModel):
    received: int = Field(description="The bytes that the server has, and so the offset at which to go on.")
    done: bool = Field(description="Whether an upload of this name has lately become a file.")


class PlaceInfo(BaseModel):
    place: PlaceName
    description: str
    kernels: list[str] = Field(description="Where its kernels come from: loops, aten or reference, in that order.")
    aten_problem: str | None = Field(description="Why aten is not among them.")
    memory_limit: int = Field(description="The bytes that this user may hold there.")
    unsupported: list[str] = Field(description="The ops that do not run there.")


class Info(BaseModel):
    version: str
    protocol: int
    user: str
    admin: bool
    places: list[PlaceInfo] = Field(description="The first is the default.")
    gpu_problem: str | None = Field(description="Why no GPU is among the places.")
    lease: float = Field(description="Seconds without a request after which a session is closed.")
    max_lease: float = Field(description="The longest that a session may ask for.")
    features: list[str] = Field(description="Any of resume, serve, files and cache.")
    heartbeat: float = Field(description="Seconds that a client should leave between heartbeats.")
    limits: dict[str, int]


class SessionReply(Info):
    id: str


class HeartbeatReply(BaseModel):
    busy: bool = Field(description="Whether the session is at work, rather than waiting on its connection.")
    connected: bool = Field(description="False if its last connection has ended.")


class AttributeSchema(BaseModel):
    kind: str
    required: bool
    default: Any = None
    choices: list[str]
    variable: bool = Field(description="Whether a tensor may be given for it.")


class OpSchema(BaseModel):
    name: str
    doc: str
    min_inputs: int
    max_inputs: int
    attrs: dict[str, AttributeSchema]
    places: list[PlaceName] = Field(description="The places that run it.")


class OpList(BaseModel):
    ops: list[OpSchema]


class Probe(BaseModel):
    status: str


class ErrorDetail(BaseModel):
    code: str = Field(examples=["invalid_argument"])
    message: str = Field(examples=["matmul: inner sizes differ, (3, 4) and (5, 2)"])


class Error(BaseModel):
    error: ErrorDetail


REQUEST_MODELS: tuple[type[BaseModel], ...] = (OpRequest, CopyRequest, SessionRequest, CancelRequest, RunRequest)
BINARY = {"schema": {"type": "string", "format": "binary"}}


def takes(*models: type[BaseModel], required: bool = True, also: str | None = None) -> dict[str, Any]:
    """The OpenAPI description of a body that a route decodes itself."""
    schemas = [{"$ref": f"#/components/schemas/{model.__name__}"} for model in models]
    schema = {"schema": schemas[0] if len(schemas) == 1 else {"anyOf": schemas}}
    content = {**({JSON: schema, MSGPACK: schema} if models else {}), **({also: BINARY} if also else {})}
    return {"requestBody": {"required": required, "content": content}}
