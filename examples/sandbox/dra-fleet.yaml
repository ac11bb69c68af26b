# Two clusters whose GPUs are handed out by a DRA driver.
clusters:
  - name: east
    nodes:
      - count: 2
        resources: {cpu: "96", memory: 1Ti}
        devices: [{class: gpu.nvidia.com, count: 8, attributes: {productName: NVIDIA A100-SXM4-40GB}}]
  - name: west
    nodes:
      - count: 2
        resources: {cpu: "96", memory: 1Ti}
        devices:
          - {class: gpu.nvidia.com, count: 8, used: 2, attributes: {productName: NVIDIA H100 80GB HBM3}}
