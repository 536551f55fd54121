"""The public functions, one module for each chapter of the array API standard. Gradient rules sit beside them."""
