"""The reconciler that suspends, archives, wakes and deletes idle sandboxes."""
