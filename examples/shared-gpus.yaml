# Eight pods on parts of GPUs, within a quota of two. Written for sandbox/shared-gpus.yaml.
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: notebooks
spec:
  capability: {nvidia.com/gpu: 2}
---
# Each slice is a seventh of a GPU.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: mig
spec:
  queue: notebooks
  tasks:
    - name: main
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: example.com/notebook:1
              resources:
                limits: {cpu: 2, nvidia.com/mig-1g.10gb: 1}
---
# Without the annotation, nvidia.com/gpu means a whole GPU.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: time-sliced
  annotations:
    hyperfed.io/shared-gpus: "true"
spec:
  queue: notebooks
  tasks:
    - name: main
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: example.com/notebook:1
              resources:
                limits: {cpu: 2, nvidia.com/gpu: 1}
---
# HAMi gives each pod 6 GiB of a card.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: hami
spec:
  queue: notebooks
  tasks:
    - name: main
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: example.com/notebook:1
              resources:
                limits: {cpu: 2, nvidia.com/gpu: 1, nvidia.com/gpumem: 6144}
---
# Volcano gives each pod a quarter of a card.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: vgpu
spec:
  queue: notebooks
  tasks:
    - name: main
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: main
              image: example.com/notebook:1
              resources:
                limits: {cpu: 2, volcano.sh/vgpu-number: 1, volcano.sh/vgpu-memory-percentage: 25}
