# One cluster with Kueue and no Volcano, and one with Volcano.
clusters:
  - name: lyon
    volcano: false
    kueue:
      resourceFlavors:
        - {name: h100, nodeLabels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}}
      clusterQueues:
        - name: research
          flavors:
            - {name: h100, nominalQuota: {nvidia.com/gpu: 8}}
          preemption: {withinClusterQueue: LowerPriority}
    nodes:
      - count: 2
        resources: {cpu: 96, memory: 1Ti, nvidia.com/gpu: 8}
        labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  - name: oslo
    nodes:
      - count: 4
        resources: {cpu: 96, memory: 1Ti, nvidia.com/gpu: 8}
