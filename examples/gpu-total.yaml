# Sixteen H100s, or else thirty-two A100s. The hub picks the pods and their clusters.
apiVersion: training.volcano.sh/v1alpha1
kind: HyperJob
metadata:
  name: sft
  annotations:
    hyperfed.io/gpus: H100:16,A100:32
    hyperfed.io/cpus-per-gpu: "8"
    hyperfed.io/memory-per-gpu: 64Gi
spec:
  plugins: {pytorch: []}
  replicatedJobs:
    - name: main
      templateSpec:
        tasks:
          - name: worker
            template:
              spec:
                restartPolicy: Never
                containers:
                  - name: main
                    image: example.com/train:1
                    command: [torchrun, train.py]
                    volumeMounts: [{name: shm, mountPath: /dev/shm}]
                volumes: [{name: shm, emptyDir: {medium: Memory}}]
