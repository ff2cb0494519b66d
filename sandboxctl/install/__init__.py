"""The objects that install the controller, and their removal."""
