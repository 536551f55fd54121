"""The Dask back end. Its modules are imported only when a server is given --dask, and by the workers."""
