"""Each library that the kernels are compared across, behind one interface. Importing one loads no other."""
