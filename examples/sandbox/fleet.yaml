# A fleet on which every example runs: hyperfed sandbox up --fleet examples/sandbox/fleet.yaml
clusters:
  - name: west
    region: us
    network: us-fabric
    labels: {tier: reserved}
    nodes:
      - count: 16
        resources: {cpu: "96", memory: 1Ti, nvidia.com/gpu: 8}
        labels: {nvidia.com/gpu.product: NVIDIA-H100-80GB-HBM3}
  - name: east
    region: us
    network: us-fabric
    labels: {tier: on-demand}
    nodes:
      - count: 12
        resources: {cpu: "96", memory: 1Ti, nvidia.com/gpu: 8}
        labels: {nvidia.com/gpu.product: NVIDIA-A100-SXM4-80GB}
  - name: north
    region: eu
    labels: {tier: reserved}
    nodes:
      - count: 8
        resources: {cpu: "96", memory: 1Ti, nvidia.com/gpu: 8}
        labels: {cloud.google.com/gke-accelerator: nvidia-a100-80gb}
      - count: 2
        resources: {cpu: "128", memory: 2Ti, amd.com/gpu: 8}
        labels: {amd.com/gpu.product-name: AMD_Instinct_MI300X_OAM}
      - count: 2
        resources: {cpu: "192", memory: 1Ti, huawei.com/Ascend910: 8}
