"""Parameter groups: parameters that share their settings."""

from collections.abc import Iterator, Mapping, Sequence, ValuesView
from typing import Any, NamedTuple, TypeAlias

from tensorwire import tree
from tensorwire.connection.sites import warn
from tensorwire.functions.creation import zeros_like
from tensorwire.optim.settings import Check, Dial, is_tracing, is_zero
from tensorwire.tensor.base import Tensor
from tensorwire_shared import dtypes
from tensorwire_shared.errors import InvalidArgumentError, ProgramError, brief
from tensorwire_shared.places import Place

State: TypeAlias = dict[str, Tensor]


def zero_state(param: Tensor) -> Tensor:
    """State is float32 for a 16-bit parameter."""
    return zeros_like(param, dtypes.working(param.dtype))


class Rules(NamedTuple):
    """What one kind of optimiser takes."""

    checks: Mapping[str, Check]  # by setting
    terms: tuple[str, ...] = ()  # the settings whose part of a step is left out while they are 0
    buffers: tuple[tuple[str, str], ...] = ()  # a term, and the state that each parameter gets once it is used
    needs: tuple[tuple[str, str], ...] = ()  # a switch, and the term without which it would do nothing


def unknown_setting(name: Any, rules: Rules) -> str:
    return f"this optimiser has no setting {brief(name)}; it has {', '.join(rules.checks)}"


def listed(params: Any) -> Any:
    return list(params) if isinstance(params, Iterator | ValuesView) else params


def is_list_of_groups(params: Any, rules: Rules) -> bool:
    """Dicts that hold other tensors beside "params" are only containers."""
    if not isinstance(params, list | tuple) or not params:
        return False
    if not all(isinstance(entry, dict) and "params" in entry for entry in params):
        return False
    others = [(name, value) for entry in params for name, value in entry.items() if name != "params"]
    if not others or not all(isinstance(leaf, Tensor) for _, value in others for leaf in tree.flatten(value)[0]):
        return True
    for name, _ in others:
        if name in rules.checks:
            raise InvalidArgumentError(
                f'the tensor under "{name}" could be a setting or a parameter; give a number here, and set the '
                "tensor through param_groups"
            )
    return False


class ParamGroup(Mapping[str, Any]):
    """An item of `param_groups`: "params", and settings that can be set."""

    def __init__(
        self, params: Sequence[Tensor], neighbours: Sequence[Tensor], rules: Rules, settings: Mapping[str, Any]
    ) -> None:
        """The settings are held on the places of `neighbours`."""
        self._params, self._rules = tuple(params), rules
        self._states: list[State] = [{} for _ in params]
        self._dials: dict[str, list[Dial]] = {}
        self._switches: dict[str, bool] = {}
        self._traced: set[str] = set()  # the switches that traced steps depend on, and the terms that they left out
        values = self._values(settings)
        for name, value in values.items():
            if not isinstance(value, bool):
                self._dials[name] = [Dial(neighbours) for _ in _parts(value)]
        self._check_needs(values)
        self._store(values)

    def __getitem__(self, name: str) -> Any:
        if name == "params":
            return self._params
        if name in self._switches:
            return self._switches[name]
        parts = tuple(dial.read() for dial in self._dials[name])
        return parts if len(parts) > 1 else parts[0]

    def __iter__(self) -> Iterator[str]:
        return iter(["params", *self._rules.checks])

    def __len__(self) -> int:
        return 1 + len(self._rules.checks)

    def __repr__(self) -> str:
        return f"<group of {len(self._params)} parameters: {self.settings()}>"

    def __setitem__(self, name: str, value: Any) -> None:
        self.update({name: value})

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            raise AttributeError(f'a group is set like a dict: group["{name}"] = ...')
        super().__setattr__(name, value)

    def settings(self) -> dict[str, Any]:
        return {name: self[name] for name in self._rules.checks}

    def update(self, settings: Any = (), /, **more: Any) -> None:
        """Set several settings, or none if one is refused."""
        self._store(self.checked(dict(settings, **more)))

    def checked(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The values that `update` would set."""
        values = self._values(settings)
        self._check_needs(values)
        for name, value in values.items():
            if not self._changes_the_ops(name, value):
                continue
            if is_tracing():
                raise ProgramError(f"this value of {name} changes which ops a step has; set it outside the trace")
            if name in self._traced:
                raise ProgramError(
                    f"a step was traced with {name}={self[name]}, and this value needs other ops; "
                    "set it before the first traced step, or make a new optimiser"
                )
        return values

    @property
    def states(self) -> list[State]:
        """What is kept between steps, for each parameter."""
        return self._states

    def tensors(self, name: str, place: Place | None) -> list[Tensor]:
        """A setting's numbers, in float64."""
        return [dial.on(place) for dial in self._dials[name]]

    def known(self, name: str) -> float | None:
        return self._dials[name][0].known()

    def _has_used(self, term: str) -> bool:
        return not self._dials[term][0].always_zero

    def relies_on(self, name: str) -> bool:
        """Whether the step that is being taken has a switch on, or needs a term. A trace fixes the answer."""
        if is_tracing():
            self._traced.add(name)
        if name in self._switches:
            return self._switches[name]
        return self._has_used(name) and self.known(name) != 0

    def _values(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        for name in settings:
            if name not in self._rules.checks:
                raise InvalidArgumentError(unknown_setting(name, self._rules))
        return {name: self._rules.checks[name](name, value) for name, value in settings.items()}

    def _check_needs(self, values: Mapping[str, Any]) -> None:
        for name, term in self._rules.needs:
            is_on = values[name] if name in values else self._switches[name]
            if is_on and is_zero(values[term] if term in values else self.known(term)):
                warn(f"{name} does nothing without a {term} above 0")

    def _changes_the_ops(self, name: str, value: Any) -> bool:
        if name in self._switches:
            return value is not self._switches[name]
        return name in self._rules.terms and not self._has_used(name) and not is_zero(value)

    def _store(self, values: Mapping[str, Any]) -> None:
        for name, value in values.items():
            if isinstance(value, bool):
                self._switches[name] = value
                continue
            for dial, part in zip(self._dials[name], _parts(value)):
                dial.set(part)
        for term, name in self._rules.buffers:
            for param, state in zip(self._params, self._states):
                if name not in state and self._has_used(term):
                    state[name] = zero_state(param)


def _parts(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
