"""Runs Volcano's and Kubeflow's own programs in place of the stand-in: `make test-volcano`."""
