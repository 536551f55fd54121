"""The data folder: users' files, their stored programs, and their caches. The front and the workers both use it."""
