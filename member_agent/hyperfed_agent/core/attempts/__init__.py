"""Creates, updates and removes the objects of each attempt."""
