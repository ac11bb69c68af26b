"""The service that clients call."""
