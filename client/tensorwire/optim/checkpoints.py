"""Reading a `state_dict`. All of it is checked before anything changes."""

from collections.abc import Collection, Mapping
from typing import Any

from tensorwire import tree
from tensorwire.functions.creation import asarray
from tensorwire.optim.groups import Rules, State, zero_state
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.conversion import to_tensor
from tensorwire_shared.errors import InvalidArgumentError

_STATE = "the optimiser's state"


def saved_settings(saved: Any, rules: Rules, count: int) -> list[dict[str, Any]]:
    """For each of `count` groups. Settings at the top level are for every group."""
    if not isinstance(saved, Mapping) or "state" not in saved or saved.keys().isdisjoint({"lr", "param_groups"}):
        raise InvalidArgumentError(f'{_STATE} is a dict with "state" and the settings, from state_dict()')
    common = {name: saved[name] for name in rules.checks if name in saved}
    groups = saved.get("param_groups", [{}] * count)
    if not isinstance(groups, list | tuple) or len(groups) != count or not all(isinstance(x, Mapping) for x in groups):
        raise InvalidArgumentError(f'the saved "param_groups" must be a list of dicts, and this optimiser has {count}')
    return [{**group, **common} for group in groups]


def saved_entries(state: Any, structure: tree.Structure) -> list[dict[str, Any]]:
    """The dict of each parameter."""
    entries = []
    for path in tree.paths(structure):
        entry = state
        for key in path:
            entry = _child(entry, key)
        if not isinstance(entry, dict):
            raise InvalidArgumentError(f"{_STATE} must keep one structure, and it has no dict at {list(path)}")
        entries.append(entry)
    _, expected = tree.flatten(tree.unflatten(structure, entries))
    tree.aligned(state, expected, _STATE)  # refuses what is left over
    return entries


def _child(node: Any, key: Any) -> Any:
    if isinstance(node, dict):
        return node.get(key)
    if isinstance(node, list | tuple) and key in range(len(node)):
        return node[key]
    return None


def fitted_state(entry: Mapping[str, Any], current: State, param: Tensor, optional: Collection[str]) -> State:
    """A parameter's saved state, on its place. Either side may lack the `optional` names, which start as zeros."""
    if any(name not in optional for name in entry.keys() ^ current.keys()):
        raise InvalidArgumentError(f"{_STATE} must keep one structure, and has {list(entry)} for {list(current)}")
    state = {name: zero_state(param) for name in current if name not in entry}
    for name, given in entry.items():
        old = current.get(name, param)
        new = state[name] = asarray(to_tensor(given, near=old), device=old.place)
        if new.shape != old.shape:
            raise InvalidArgumentError(f"a saved state of shape {new.shape} does not fit one of shape {old.shape}")
    return state
