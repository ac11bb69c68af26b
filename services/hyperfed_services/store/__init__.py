"""The hub's durable state, in etcd."""
