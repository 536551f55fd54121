"""Request and reply bodies, in JSON or msgpack."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from tensorwire_shared import wire
from tensorwire_shared.errors import InvalidArgumentError, LimitError, ProtocolError, TensorwireError

JSON = "application/json"
NPY = "application/x-npy"
_M = TypeVar("_M", bound=BaseModel)


def encode(content: Any, as_msgpack: bool) -> tuple[bytes, str]:
    """The bytes, and their media type."""
    if as_msgpack:
        return wire.pack(content), wire.MSGPACK
    return json.dumps(content, allow_nan=False, separators=(",", ":")).encode(), JSON


def parse(body: bytes | bytearray, is_msgpack: bool, model: type[_M]) -> _M:
    """Any body that is not declared as msgpack is read as JSON, so curl needs no header. An empty one is `{}`."""
    try:
        document = {} if not body else wire.unpack(body) if is_msgpack else json.loads(body)
        return model.model_validate(document)
    except ValidationError as error:
        raise invalid(error.errors()) from None
    except TensorwireError:
        raise
    except RecursionError:
        raise LimitError("the body is nested too deeply") from None
    except ValueError as error:
        raise ProtocolError(f"the body is not valid JSON: {error}") from None


def invalid(problems: Any) -> InvalidArgumentError:
    first = problems[0]
    return InvalidArgumentError(f"{'.'.join(map(str, first['loc']))[:200] or 'the body'}: {first['msg'][:200]}")
