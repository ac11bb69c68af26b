"""Measures how much slower the hub is than writing jobs straight to the members."""
