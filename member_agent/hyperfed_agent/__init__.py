"""The agent that runs in each member cluster."""
