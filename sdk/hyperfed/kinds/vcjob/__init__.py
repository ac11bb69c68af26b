"""Supports Volcano's Job, called VCJob here to tell it from the batch Job."""
