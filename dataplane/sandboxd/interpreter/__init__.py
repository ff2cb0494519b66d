"""The code interpreter: Jupyter kernels that run cells."""
