"""The reconciler that suspends, archives, wakes and deletes idle sandboxes.

plan.py decides each action from what observed.py holds. executor.py performs it, behind the live
reads of guards.py. docs/architecture.md says why this is safe wherever the controller stops.
"""
