"""GPUs that several pods share: MIG, time slicing, MPS, HAMi and Volcano's vGPU."""
