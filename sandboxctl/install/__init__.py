"""The objects that install the controller and the router, and their removal."""
