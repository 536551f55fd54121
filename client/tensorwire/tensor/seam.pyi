from typing import TypeAlias

from tensorwire.methods.basics import Basics
from tensorwire.methods.gradients import Gradients
from tensorwire.methods.gradients import NodeMethods as NodeMethods
from tensorwire.methods.numpy_like import NumpyMethods
from tensorwire.methods.operators import Operators
from tensorwire.structured import SelectedRows
from tensorwire.tensor.base import Tensor
from tensorwire.tensor.tape import Edge as Edge
from tensorwire.tensor.views import View, Views

Alias: TypeAlias = View | Views
Gradient: TypeAlias = Tensor | SelectedRows

class TensorMethods(Basics, Gradients, NumpyMethods, Operators): ...

def attach(target: type, *sources: type) -> None: ...
