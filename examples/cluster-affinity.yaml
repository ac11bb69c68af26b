# The job may use only west and east. Of those, the policy prefers reserved capacity.
apiVersion: policy.karmada.io/v1alpha1
kind: PropagationPolicy
metadata:
  name: reserved-first
spec:
  resourceSelectors:
    - apiVersion: training.volcano.sh/v1alpha1
      kind: HyperJob
      name: finetune
  placement:
    clusterAffinities:
      - affinityName: reserved
        labelSelector:
          matchLabels: {tier: reserved}
      - affinityName: anywhere
---
apiVersion: training.volcano.sh/v1alpha1
kind: HyperJob
metadata:
  name: finetune
spec:
  replicatedJobs:
    - name: trainer
      replicas: 2
      clusterNames: [west, east]
      templateSpec:
        tasks:
          - name: worker
            replicas: 4
            template:
              spec:
                restartPolicy: OnFailure
                containers:
                  - name: train
                    image: example.com/finetune:1.0
                    resources:
                      limits: {nvidia.com/gpu: 4}
