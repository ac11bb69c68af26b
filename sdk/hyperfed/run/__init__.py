"""Turns a command and a few options into an ordinary HyperJob, for `hyperfed run`."""
