"""Lists the kinds of job that Kueue can manage."""

INTEGRATIONS = {
    kind: f"{api_version}/{kind}"
    for api_version, kinds in {
        "batch/v1": ("Job",),
        "apps/v1": ("Deployment", "StatefulSet"),
        "jobset.x-k8s.io/v1alpha2": ("JobSet",),
        "kubeflow.org/v1": ("JAXJob", "PaddleJob", "PyTorchJob", "TFJob", "XGBoostJob"),
        "kubeflow.org/v2beta1": ("MPIJob",),
        "leaderworkerset.x-k8s.io/v1": ("LeaderWorkerSet",),
        "ray.io/v1": ("RayCluster", "RayJob"),
        "trainer.kubeflow.org/v1alpha1": ("TrainJob",),
        "workload.codeflare.dev/v1beta2": ("AppWrapper",),
    }.items()
    for kind in kinds
}
"""Each kind with its `apiVersion/kind`."""
