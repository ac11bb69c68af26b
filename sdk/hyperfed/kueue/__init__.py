"""What the hub and the agent both need to know about a member cluster that runs Kueue."""
