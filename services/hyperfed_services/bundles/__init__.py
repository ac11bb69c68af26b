"""Keeps the bundles that jobs name: a record for each in etcd, and its bytes in a folder or S3."""
