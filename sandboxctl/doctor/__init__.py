"""The checks of `sandboxctl doctor`. Only those of `network` write anything."""
