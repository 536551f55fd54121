"""The methods of a Tensor."""
