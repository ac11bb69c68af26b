"""Reads every kind of workload into one model.

A workload (`workload.py`) has groups of children. A child (`child.py`) is the job that one member
gets, and its manifest is a `Template`. A child's pods come in parts (`parts.py`), such as a master
and its workers. Placement sees each part as a pod set (`podsets.py`).

Each subfolder holds one kind or family of kinds. Its `adapter.py` implements `KindAdapter`, and its
`validation.py` has the schema.
"""
