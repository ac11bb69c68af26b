"""The models and checks of objects that are not workloads."""
