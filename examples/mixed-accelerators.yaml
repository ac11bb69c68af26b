# One gang on three kinds of accelerator. Each group goes where its kind is free, and none starts
# until all can.
apiVersion: training.volcano.sh/v1alpha1
kind: HyperJob
metadata:
  name: rlhf
spec:
  replicatedJobs:
    - name: policy
      templateSpec:
        tasks:
          - name: learner
            replicas: 10
            template:
              spec:
                restartPolicy: OnFailure
                containers:
                  - name: learn
                    image: example.com/rlhf:cuda
                    resources:
                      limits: {nvidia.com/gpu: 8}
    - name: rollout
      templateSpec:
        tasks:
          - name: actor
            replicas: 8
            template:
              spec:
                restartPolicy: OnFailure
                containers:
                  - name: act
                    image: example.com/rlhf:rocm
                    resources:
                      limits: {amd.com/gpu: 2}
    - name: reward
      templateSpec:
        tasks:
          - name: judge
            replicas: 2
            template:
              spec:
                restartPolicy: OnFailure
                containers:
                  - name: score
                    image: example.com/rlhf:cann
                    resources:
                      limits: {huawei.com/Ascend910: 4}
