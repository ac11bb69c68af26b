# What an agent may be told to write, by the names in allowKinds.
workloads:
  vcjob: {group: batch.volcano.sh, resource: jobs}
  tfjob: {group: kubeflow.org, resource: tfjobs}
  pytorchjob: {group: kubeflow.org, resource: pytorchjobs}
  mpijob: {group: kubeflow.org, resource: mpijobs}
  batchjob: {group: batch, resource: jobs}
  jobset: {group: jobset.x-k8s.io, resource: jobsets}
  raycluster: {group: ray.io, resource: rayclusters}
  rayjob: {group: ray.io, resource: rayjobs}
  leaderworkerset: {group: leaderworkerset.x-k8s.io, resource: leaderworkersets}
  podcliqueset: {group: grove.io, resource: podcliquesets}
dependencies:
  configmap: {group: "", resource: configmaps}
  serviceaccount: {group: "", resource: serviceaccounts}
secrets:
  secret: {group: "", resource: secrets}
fixtures:
  queue: {group: scheduling.volcano.sh, resource: queues}
  priorityclass: {group: scheduling.k8s.io, resource: priorityclasses}
namespaces:
  namespace: {group: "", resource: namespaces}
