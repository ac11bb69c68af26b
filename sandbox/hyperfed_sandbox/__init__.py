"""A local federation: real etcd and API servers, simulated nodes."""
