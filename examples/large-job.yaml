# 200 GPUs, which no cluster has. The hub splits the workers over as few clusters as it can.
apiVersion: training.volcano.sh/v1alpha1
kind: HyperJob
metadata:
  name: pretrain
spec:
  maxDomains: 2
  replicatedJobs:
    - name: trainer
      splitPolicy:
        mode: auto
        accelerators: 200
        acceleratorType: nvidia.com/gpu
      templateSpec:
        tasks:
          - name: worker
            replicas: 25
            template:
              spec:
                restartPolicy: OnFailure
                containers:
                  - name: train
                    image: example.com/pretrain:1.0
                    resources:
                      requests: {cpu: 64, memory: 512Gi}
                      limits: {nvidia.com/gpu: 8}
