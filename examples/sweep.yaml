# A hundred trials with one GPU each, four at a time. Each gets its index as an argument.
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata:
  name: sweep
  annotations:
    hyperfed.io/array: 0-99%4
spec:
  tasks:
    - name: trial
      replicas: 1
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: trial
              image: example.com/train:1
              command: [python, trial.py, --seed, $(HYPERFED_ARRAY_INDEX)]
              resources:
                limits: {nvidia.com/gpu: 1}
