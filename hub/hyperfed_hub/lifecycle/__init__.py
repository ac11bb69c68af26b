"""Updates a workload's record after reports, edits and timeouts. Start at `reconcile.py`."""
