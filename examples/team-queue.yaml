# A plain VCJob with all that it needs. The hub takes these along to whichever cluster it picks.
apiVersion: v1
kind: Namespace
metadata:
  name: vision
---
apiVersion: scheduling.volcano.sh/v1beta1
kind: Queue
metadata:
  name: vision
spec:
  capability: {nvidia.com/gpu: 32}
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: deadline
value: 1000
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: detector
  namespace: vision
data:
  EPOCHS: "90"
---
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: detector
  namespace: vision
spec:
  queue: vision
  priorityClassName: deadline
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          restartPolicy: OnFailure
          containers:
            - name: train
              image: example.com/detector:1.0
              envFrom:
                - configMapRef: {name: detector}
              resources:
                limits: {nvidia.com/gpu: 8}
