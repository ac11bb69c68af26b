# Fourteen workers on H100s, or on A100s if too few H100s are free. They never get some of each.
apiVersion: training.volcano.sh/v1alpha1
kind: HyperJob
metadata:
  name: finetune
  annotations:
    hyperfed.io/gpu-types: H100,A100
spec:
  replicatedJobs:
    - name: trainer
      splitPolicy: {mode: auto}
      templateSpec:
        tasks:
          - name: worker
            replicas: 14
            template:
              spec:
                restartPolicy: OnFailure
                containers:
                  - name: train
                    image: example.com/train:1
                    resources:
                      limits: {nvidia.com/gpu: 8}
