"""Follows each job's pods: their counts, their health and the reasons why they wait."""
