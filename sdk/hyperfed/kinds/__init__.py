"""One model for every kind of workload: groups of children, each made of pod sets."""
