"""The LeaderWorkerSet."""
