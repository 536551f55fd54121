"""`torch.tensorwire`: the counterpart of `torch.cuda`. Device N is `places[N]` of the current session."""

import contextlib
import secrets
import struct
from typing import Any

import torch

from tensorwire.core import current
from tensorwire.core.session import Memory, opened
from tensorwire.torch.emitting import torch_errors
from tensorwire.torch.keys import KEYS
from tensorwire_shared.places import Place

_STATE = struct.Struct("<QQ")
_initialized = True  # or activation checkpointing would not restore the random state


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def _is_in_bad_fork() -> bool:
    return False


def device_count() -> int:
    """Libraries ask this as they load, so it opens no session. Every server has one place."""
    return len(opened[-1].places) if opened else 1


def current_device() -> int:
    return 0


def _index(device: Any) -> int:
    return device if isinstance(device, int) else 0 if device is None else torch.device(device).index or 0


def place_of(device: Any = None) -> Place:
    places = current.current_session().places
    if not 0 <= _index(device) < len(places):
        raise RuntimeError(f"there is no tensorwire:{_index(device)}; the server's places are {', '.join(places)}")
    return places[_index(device)]


def get_device_name(device: Any = None) -> str:
    return f"{place_of(device)} at {current.current_session().url}"


def set_device(device: Any) -> None:
    if _index(device):
        raise NotImplementedError(f'the current device is always the first; name "tensorwire:{_index(device)}" instead')


def device(device: Any) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext()


def synchronize(device: Any = None) -> None:
    with torch_errors():
        current.synchronize()


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(*args: Any, **kwargs: Any) -> bool:
    return True


def manual_seed(seed: int) -> None:
    KEYS.state = int(seed) % 2**63, 0


manual_seed_all = manual_seed


def seed() -> None:
    manual_seed(secrets.randbits(64))


def initial_seed() -> int:
    return KEYS.state[0]


def get_rng_state(device: Any = None) -> torch.Tensor:
    return torch.frombuffer(bytearray(_STATE.pack(*KEYS.state)), dtype=torch.uint8)


def set_rng_state(new_state: torch.Tensor, device: Any = None) -> None:
    if new_state.dtype is not torch.uint8 or new_state.numel() != _STATE.size:
        raise RuntimeError("that is not a state from torch.tensorwire.get_rng_state()")
    KEYS.state = _STATE.unpack(bytes(new_state.tolist()))


def get_rng_state_all() -> list[torch.Tensor]:
    return [get_rng_state()]


def set_rng_state_all(new_states: list[torch.Tensor]) -> None:
    set_rng_state(new_states[0])


def _memory(device: Any) -> Memory:
    return current.current_session().memory(place_of(device))


def memory_allocated(device: Any = None) -> int:
    return _memory(device).held


def max_memory_allocated(device: Any = None) -> int:
    return _memory(device).peak


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device: Any = None) -> None:
    current.current_session().memory(place_of(device), reset_peak=True)


def memory_stats(device: Any = None) -> dict[str, int]:
    held, peak, _ = _memory(device)
    counts = {"current": held, "peak": peak}
    return {f"{kind}_bytes.all.{when}": n for kind in ("allocated", "reserved") for when, n in counts.items()}


def mem_get_info(device: Any = None) -> tuple[int, int]:
    """What this user has free, and their limit."""
    return _memory(device).free, current.current_session().limits[place_of(device)]


get_memory_info = mem_get_info


def empty_cache() -> None:
    """The server gives idle memory back by itself, as soon as anyone else needs it."""
