"""Handles everything in the member other than jobs: nodes, dependencies and admission."""
