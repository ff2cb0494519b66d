"""The reconcilers that copy workspaces: for snapshots, forks, rollbacks, and templates' members.

Each puts the annotation `awaiting-files` on the Sandboxes that are to get files, which keeps every
request out. `filling.py` then has a router copy the files, or a CSI driver clone them, and the
reconciler takes the annotation off. docs/architecture.md says why this is safe wherever it stops.
"""
