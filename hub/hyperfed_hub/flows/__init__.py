"""Makes the decisions about a JobFlow. Start reading at `advancing.py`."""
