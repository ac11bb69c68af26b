"""The stand-in is the process that simulates kubelets, schedulers, Volcano and Kubeflow's operator.

Its decisions are pure: they take objects and a time, and return a `Plan` of writes. They keep their
state in the objects, so a restart of this process or of an API server loses nothing. `member`
passes changes to the decisions, and `cache` carries out their plans.
"""
