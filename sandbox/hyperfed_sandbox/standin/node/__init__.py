"""Stands in for kubelets, and runs pods' commands."""
