"""Filters, which rule clusters out, and scorers, which order the rest."""
