"""Runs JobFlows on the store: `driver.py` writes, and `cache.py` keeps them ready to be read."""
