"""The checks of `sandboxctl doctor`."""
