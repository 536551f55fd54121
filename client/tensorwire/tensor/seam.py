"""The one place where a layer is given something from above.

`Tensor` and `Node` inherit from the two empty classes here, and `tensorwire.methods` fills them, since their methods
call functions that need both. seam.pyi shows type checkers and editors the outcome.
"""

_OWN = {"__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__static_attributes__"}

Alias = Edge = Gradient = object


class TensorMethods:
    __slots__ = ()


class NodeMethods:
    __slots__ = ()


def attach(target: type, *sources: type) -> None:
    for source in sources:
        for name in vars(source).keys() - _OWN:
            setattr(target, name, vars(source)[name])
