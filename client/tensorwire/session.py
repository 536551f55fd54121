"""Sessions, under the module name that programs may import them from."""

from tensorwire.core.current import connect, current_session, synchronize
from tensorwire.core.session import Session, Stats

__all__ = ["Session", "Stats", "connect", "current_session", "synchronize"]
