"""A made-up kind of workload, which shows what the folder of a new kind needs."""
