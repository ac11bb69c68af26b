# A GPU job that reads from a cache. The cache needs no GPU, but goes to east, where the job
# fits too. Its Service and the job's volume claim go along.
apiVersion: apps/v1
kind: Deployment
metadata: {name: cache}
spec:
  selector: {matchLabels: {app: cache}}
  template:
    metadata: {labels: {app: cache}}
    spec:
      containers:
        - name: cache
          image: example.com/cache:1
          resources: {requests: {cpu: 2}}
---
apiVersion: v1
kind: Service
metadata: {name: cache}
spec:
  selector: {app: cache}
  ports: [{port: 6379}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: checkpoints}
spec:
  accessModes: [ReadWriteOnce]
  resources: {requests: {storage: 100Gi}}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: finetune
  annotations: {hyperfed.io/same-cluster-as: deployment/cache}
spec:
  template:
    spec:
      restartPolicy: Never
      containers:
        - name: main
          image: example.com/train:1
          args: [--cache=cache:6379]
          resources: {limits: {nvidia.com/gpu: 8}}
          volumeMounts: [{name: checkpoints, mountPath: /checkpoints}]
      volumes:
        - name: checkpoints
          persistentVolumeClaim: {claimName: checkpoints}
