"""Commands as WASI modules. The .wat files here are the modules that every sandbox has."""
