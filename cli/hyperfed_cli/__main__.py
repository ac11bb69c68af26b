"""Runs the command as `python -m hyperfed_cli`."""

from hyperfed_cli.main import main

main()
