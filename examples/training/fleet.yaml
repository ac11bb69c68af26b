# Two clusters of one GPU each, so that a job of two GPUs needs both. Their pods can reach each other.
clusters:
  - name: west
    network: fabric
    nodes:
      - count: 1
        resources: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 1}
  - name: east
    network: fabric
    nodes:
      - count: 1
        resources: {cpu: "8", memory: 64Gi, nvidia.com/gpu: 1}
