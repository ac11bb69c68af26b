# Two pods that each claim four GPUs with more than 70 GiB of memory. It needs a cluster with a DRA
# driver, such as those in sandbox/dra-fleet.yaml.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata: {name: large-gpus}
spec:
  spec:
    devices:
      requests:
        - name: gpus
          exactly:
            deviceClassName: gpu.nvidia.com
            count: 4
            selectors:
              - cel:
                  expression: device.capacity['gpu.nvidia.com'].memory.isGreaterThan(quantity('70Gi'))
---
apiVersion: batch.volcano.sh/v1alpha1
kind: Job
metadata: {name: finetune}
spec:
  tasks:
    - name: worker
      replicas: 2
      template:
        spec:
          restartPolicy: Never
          resourceClaims: [{name: gpus, resourceClaimTemplateName: large-gpus}]
          containers:
            - name: main
              image: example.com/train:1
              resources:
                requests: {cpu: "8"}
                claims: [{name: gpus}]
