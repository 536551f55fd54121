"""What happens at an overflow, a division by zero or an invalid operation. The server never reports one."""

from typing import Any

import numpy as np

from tensorwire_shared.errors import UnsupportedError, brief


def _checked(settings: dict[str, Any]) -> dict[str, Any]:
    for name, action in settings.items():
        if action not in (None, "ignore"):
            raise UnsupportedError(
                f"{name}={brief(action)}: the server does not report floating-point errors, so only 'ignore' can be "
                "honoured. Test the result with isfinite"
            )
    return settings


def errstate(**settings: Any) -> np.errstate:
    """A context that silences NumPy's warnings, which only arithmetic on the client's own numbers gives."""
    return np.errstate(**_checked(settings))


def seterr(all: Any = None, divide: Any = None, over: Any = None, under: Any = None, invalid: Any = None) -> Any:
    """As `errstate`, from now on. It gives the settings as they were for arrays."""
    np.seterr(**_checked({"all": all, "divide": divide, "over": over, "under": under, "invalid": invalid}))
    return geterr()


def geterr() -> dict[str, str]:
    """The settings for arrays."""
    return dict.fromkeys(np.geterr(), "ignore")
