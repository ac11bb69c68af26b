"""The `hyperfed` command."""
