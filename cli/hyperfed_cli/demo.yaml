apiVersion: training.volcano.sh/v1alpha1
kind: HyperJob
metadata:
  name: pretrain
spec:
  replicatedJobs:
    - name: trainer
      replicas: 2
      templateSpec:
        tasks:
          - name: worker
            replicas: 128
            template:
              spec:
                restartPolicy: OnFailure
                containers:
                  - name: train
                    image: example.com/pretrain:1.0
                    resources:
                      requests: {cpu: 8, memory: 64Gi, nvidia.com/gpu: 1}
                      limits: {nvidia.com/gpu: 1}
