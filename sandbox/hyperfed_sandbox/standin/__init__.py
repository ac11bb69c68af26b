"""What the sandbox simulates: kubelets, and Volcano's controller, scheduler and admission.

Decisions are pure: they take objects and a time, and return a `Plan` of writes. They keep what they
must remember in the objects, so a restart of this process or of an API server loses nothing.
Only `__main__`, `provision`, `webhook`, `member`, `mirror` and `workqueue` do I/O.
"""
