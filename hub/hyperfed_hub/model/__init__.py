"""Defines the stored records and the agents' reports, with the rules that need nothing else."""
