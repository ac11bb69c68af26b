# Two clusters with racks. One describes them by node labels, and the other by HyperNodes.
clusters:
  - name: west
    topology: [example.com/rack, example.com/block]
    nodes:
      - count: 3
        resources: &eight {cpu: "96", memory: 1Ti, nvidia.com/gpu: 8}
        labels: {example.com/rack: r1, example.com/block: b1}
      - count: 3
        resources: *eight
        labels: {example.com/rack: r2, example.com/block: b1}
  - name: east
    topology: [example.com/rack, example.com/block]
    topologySource: HyperNodes
    nodes:
      - count: 4
        resources: *eight
        labels: {example.com/rack: r1, example.com/block: b1}
      - count: 2
        resources: *eight
        labels: {example.com/rack: r2, example.com/block: b1}
