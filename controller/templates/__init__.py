"""Pure functions about templates, shared by the reconcilers of claims, pools and Sandboxes."""
