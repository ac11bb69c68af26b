"""Connects the agent to the hub: joining, credentials and the gRPC stream."""
