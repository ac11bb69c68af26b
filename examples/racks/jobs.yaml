# For the fleet beside this file. The first job needs four nodes in one rack.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: one-rack
spec:
  networkTopology: {mode: hard, highestTierName: rack}
  tasks:
    - name: worker
      replicas: 4
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
---
# The second needs one block, and in it a rack for each pair of pods.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: pairs
spec:
  networkTopology: {mode: hard, highestTierName: block}
  tasks:
    - name: worker
      replicas: 4
      partitionPolicy:
        totalPartitions: 2
        partitionSize: 2
        networkTopology: {mode: hard, highestTierName: rack}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: example.com/trainer:1
              resources:
                limits: {nvidia.com/gpu: 8}
