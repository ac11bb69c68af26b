"""Examines each job's pods: their health, their probes and the reasons why they wait."""
