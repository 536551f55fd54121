"""The methods of a Tensor. Importing this attaches them; tensor/seam.py says why."""

from tensorwire.methods.basics import Basics
from tensorwire.methods.gradients import Gradients, NodeMethods
from tensorwire.methods.numpy_like import NumpyMethods
from tensorwire.methods.operators import Operators
from tensorwire.tensor import seam

seam.attach(seam.TensorMethods, Basics, Gradients, NumpyMethods, Operators)
seam.attach(seam.NodeMethods, NodeMethods)
