"""Read, check and normalise manifests."""
