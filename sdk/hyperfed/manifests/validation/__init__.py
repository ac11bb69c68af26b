"""The checks that all kinds share."""
