"""Supports the Deployment and the StatefulSet."""
