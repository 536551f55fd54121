"""What all optimisers share: their groups, their settings as attributes, the outline of a step, and checkpoints."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from tensorwire import tree
from tensorwire.functions.logic import where
from tensorwire.optim import checkpoints, gradients
from tensorwire.optim.gradients import Gradient
from tensorwire.optim.groups import ParamGroup, Rules, State, is_list_of_groups, listed, unknown_setting, zero_state
from tensorwire.optim.settings import amount, beside, is_tracing
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.scope import no_grad
from tensorwire_shared import dtypes
from tensorwire_shared.dtypes import DType
from tensorwire_shared.errors import InvalidArgumentError, InvalidTypeError
from tensorwire_shared.places import Place


class Batch(NamedTuple):
    """The parameters of one group that step on one place in one dtype, and so share the small ops of a step."""

    number: int
    group: ParamGroup
    place: Place | None
    dtype: DType
    members: list[int]  # positions in `params`

    def setting(self, name: str) -> Tensor:
        """In the dtype of the step."""
        return self.group.tensors(name, self.place)[0].astype(self.dtype, copy=False)


class Setting:
    """An attribute of an optimiser that stands for the same setting of all its groups."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, optimiser: "Optimizer | None", owner: type | None = None) -> Any:
        if optimiser is None:
            return self
        first, *others = [group[self._name] for group in optimiser.param_groups]
        if others and (is_tracing() or any(other != first for other in others)):
            raise InvalidArgumentError(f"each group has its own {self._name}; read it from param_groups")
        return first

    def __set__(self, optimiser: "Optimizer", value: Any) -> None:
        checked = [group.checked({self._name: value}) for group in optimiser.param_groups]
        for group, values in zip(optimiser.param_groups, checked):
            group.update(values)


class Optimizer:
    """Updates `params` in place: a tensor, nested lists, tuples and dicts of them, or a list of parameter groups.

    A subclass defines `_update` and, if it keeps state, `_initial_state`.
    """

    _rules: ClassVar[Rules] = Rules({"lr": amount})
    params: Sequence[Tensor] = ()
    lr = Setting()

    def __init__(self, params: Any, lr: Any, **settings: Any) -> None:
        params, defaults = listed(params), {"lr": lr, **settings}
        self._is_grouped = is_list_of_groups(params, self._rules)
        if self._is_grouped:
            entries = [{**entry, "params": listed(entry["params"])} for entry in params]
            params = [{"params": entry["params"]} for entry in entries]
        else:
            entries = [{"params": params}]
        self.params, self._structure = tree.flatten(params)
        _check_parameters(self.params)
        groups = []
        for entry in entries:
            members, _ = tree.flatten(entry.pop("params"))
            groups.append(ParamGroup(members, members or self.params[:1], self._rules, defaults | entry))
        self._groups = tuple(groups)
        self._batches = _batches(groups)
        self._state = [state for group in groups for state in group.states]
        for param, state in zip(self.params, self._state):
            state.update(self._initial_state(param))

    def __init_subclass__(cls) -> None:
        if "_update" in vars(cls) and cls._step_batch is not Optimizer._step_batch:
            raise InvalidTypeError(f"{cls.__name__}._update would never be called; subclass Optimizer itself")

    def __setattr__(self, name: str, value: Any) -> None:
        """A misspelt setting would otherwise be a new attribute. A user's subclass may have any."""
        is_ours = "_rules" in vars(type(self))
        if is_ours and not name.startswith("_") and not hasattr(type(self), name):
            raise AttributeError(unknown_setting(name, self._rules))
        super().__setattr__(name, value)

    @property
    def param_groups(self) -> tuple[ParamGroup, ...]:
        """Each is like a dict of "params" and the settings. Setting one also reaches steps traced already."""
        return self._groups

    def _initial_state(self, param: Tensor) -> State:
        return {}

    def _update(self, param: Tensor, grad: Any, state: State, lr: Tensor) -> None:
        raise NotImplementedError

    def step(self, grads: Any = None, *, skip_nonfinite: bool = False) -> Tensor | None:
        """Update each parameter that has a gradient: its `.grad`, or its entry in `grads`, nested as they are.

        With `skip_nonfinite`, nothing changes unless all gradients are finite, and the result says whether they were.
        """
        found = gradients.own_gradients(self.params) if grads is None else self._given_gradients(grads)
        gradients.require_some(found)
        with no_grad():
            working = {
                n: gradients.cast(grad, dtypes.working(self.params[n].dtype))
                for n, grad in enumerate(found)
                if grad is not None
            }
            finite = gradients.all_finite(list(working.values())) if skip_nonfinite else None
            for batch in self._batches:
                if own := {n: working[n] for n in batch.members if n in working}:
                    self._step_batch(batch, own, None if finite is None else beside(finite, batch.place))
        return finite

    def _step_batch(self, batch: Batch, grads: Mapping[int, Gradient], gate: Tensor | None) -> None:
        """`grads` go by position in `params`. If `gate` turns out false, everything must keep its value."""
        lr = batch.setting("lr")
        for n, grad in grads.items():
            param, state = self.params[n], self._state[n]
            if gate is None:
                self._update(param, grad, state, lr)
                continue
            old_param, old_state = param.detach(), _snapshot(state)
            self._update(param, grad, state, lr)
            param[...] = where(gate, param, old_param)
            for name, old in old_state.items():
                state[name][...] = where(gate, state[name], old)

    def _given_gradients(self, grads: Any) -> list[Gradient | None]:
        """All are checked before any parameter changes."""
        try:
            given = tree.aligned(grads, self._structure, "the gradients")
        except InvalidArgumentError:
            if not self._is_grouped or not isinstance(grads, list | tuple):
                raise
            given = tree.aligned([{"params": entry} for entry in grads], self._structure, "the gradients")
        return [gradients.fitted(grad, param) for grad, param in zip(given, self.params)]

    def zero_grad(self) -> None:
        """Set every parameter's `.grad` back to None."""
        for param in self.params:
            param.clear_grad()

    clear_grad = zero_grad

    def state_dict(self) -> dict[str, Any]:
        """The settings, and the state nested like the parameters, for `tw.save`. Later steps do not change it."""
        settings = [group.settings() for group in self._groups]
        state = tree.unflatten(self._structure, self._saved_state())
        if len(settings) == 1:
            return {**settings[0], "state": state}
        return {"param_groups": settings, "state": state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`. A setting that it lacks stays as it is."""
        settings = checkpoints.saved_settings(saved, self._rules, len(self._groups))
        entries = checkpoints.saved_entries(saved["state"], self._structure)
        optional = [name for term, name in self._rules.buffers if all(term in values for values in settings)]
        states = [
            checkpoints.fitted_state(entry, current, param, optional)
            for entry, current, param in zip(entries, self._saved_state(), self.params)
        ]
        settings = [group.checked(values) for group, values in zip(self._groups, settings)]
        for group, values in zip(self._groups, settings):
            group.update(values)
        with no_grad():
            self._load_state(states)

    def _saved_state(self) -> list[State]:
        return [_snapshot(state) for state in self._state]

    def _load_state(self, states: Sequence[State]) -> None:
        """In place, so that it reaches steps that were traced earlier."""
        for param, own, loaded in zip(self.params, self._state, states):
            for name, x in loaded.items():
                if name not in own:
                    own[name] = zero_state(param)
                own[name][...] = x


def _snapshot(state: State) -> State:
    return {name: x.detach() for name, x in state.items()}


def _check_parameters(params: Sequence[Any]) -> None:
    if not params or not all(isinstance(p, Tensor) and dtypes.KIND[p.dtype] == "f" for p in params):
        raise InvalidTypeError("an optimiser needs parameters, and they must be tensors of a real floating dtype")
    if len(set(map(id, params))) != len(params):
        raise InvalidArgumentError("a parameter is listed twice, so it would be updated twice")


def _batches(groups: Sequence[ParamGroup]) -> list[Batch]:
    batches: dict[tuple[int, Place | None, DType], Batch] = {}
    members = [(group, param) for group in groups for param in group["params"]]
    for position, (group, param) in enumerate(members):
        place, dtype = param.place, dtypes.working(param.dtype)
        batch = batches.setdefault((id(group), place, dtype), Batch(len(batches), group, place, dtype, []))
        batch.members.append(position)
    return list(batches.values())
