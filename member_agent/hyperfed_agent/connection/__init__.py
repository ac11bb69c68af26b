"""The stream to the hub, and the identity that it is opened with."""
