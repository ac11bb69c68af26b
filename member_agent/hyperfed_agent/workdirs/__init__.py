"""Downloads bundles from the hub and streams them into pods, as the core decides."""
