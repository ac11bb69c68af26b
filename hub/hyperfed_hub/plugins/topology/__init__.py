"""Fits pods into the network domains of a cluster, such as its racks."""
