# A Kubeflow TrainJob with a runtime of its own, which travels with it to north. The initializer
# fetches the model first, and then the two nodes start as a gang.
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainingRuntime
metadata:
  name: fine-tuning
spec:
  mlPolicy:
    numNodes: 1
    torch: {}
  template:
    spec:
      replicatedJobs:
        - name: model-initializer
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: model-initializer}
            spec:
              template:
                spec:
                  containers:
                    - name: model-initializer
                      image: example.com/fetch:1.0
        - name: node
          dependsOn: [{name: model-initializer, status: Complete}]
          template:
            metadata:
              labels: {trainer.kubeflow.org/trainjob-ancestor-step: trainer}
            spec:
              template:
                spec:
                  schedulerName: volcano
                  containers:
                    - name: node
                      image: example.com/fine-tune:1.0
---
apiVersion: trainer.kubeflow.org/v1alpha1
kind: TrainJob
metadata:
  name: tune
spec:
  runtimeRef: {kind: TrainingRuntime, name: fine-tuning}
  initializer:
    model: {storageUri: "s3://models/base"}
  trainer:
    numNodes: 2
    resourcesPerNode:
      limits: {cpu: 32, nvidia.com/gpu: 8}
