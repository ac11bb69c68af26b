"""Runs arrays: `driver.py` creates and removes their tasks' jobs, and stores their statuses."""
