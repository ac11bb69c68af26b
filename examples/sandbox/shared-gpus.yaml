# Nodes with four ways of sharing GPUs. `resources` counts the physical GPUs.
clusters:
  - name: sliced
    nodes:
      - resources: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 2}
        sharing: {scheme: mig-mixed, profiles: {1g.10gb: 4, 3g.40gb: 1}}
      - resources: {cpu: 32, memory: 128Gi, nvidia.com/gpu: 2}
        labels: {nvidia.com/gpu.product: Tesla-T4}
        sharing: {scheme: time-slicing, replicas: 4}
      - resources: {cpu: 64, memory: 512Gi, nvidia.com/gpu: 2}
        sharing: {scheme: volcano-vgpu}
  - name: hami
    nodes:
      - resources: {cpu: 32, memory: 128Gi, nvidia.com/gpu: 2}
        labels: {nvidia.com/gpu.product: NVIDIA-L4}
        sharing: {scheme: hami, memory: 24Gi}
