"""Sessions, values, and ops on bare values. It knows no Tensor, no views and no tape."""
