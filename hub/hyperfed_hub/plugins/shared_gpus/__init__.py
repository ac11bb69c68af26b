"""Settles which shared GPUs a child may get in each cluster, and what it is charged for them."""
