"""Runs JobFlows: `driver.py` advances them, and `cache.py` indexes them for readers."""
