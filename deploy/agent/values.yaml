# Built from deploy/Dockerfile.
image: hyperfed:0.1.0
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# HOST:PORT of the hub. Required.
hubs: []
# From `hyperfed cluster join`. Needed until the cluster has joined, and ignored afterwards.
joinToken: ""
# Instead: a Secret of your own, with the token under the key `token`.
joinTokenSecret: ""

# DaemonSet or Deployment. One pod leads, and the others only poll a Lease.
kind: DaemonSet
# Of a Deployment.
replicas: 2
nodeSelector:
  kubernetes.io/os: linux
tolerations: []
affinity: {}
priorityClassName: ""
# A PersistentVolumeClaim for the state folder of a Deployment with one replica. None is needed,
# since the agents keep their identity and their journal in the cluster.
stateClaim: ""

# The only namespaces in which the hub may write. Empty allows all but kube-system and the agent's
# own. Unless there is a pattern such as team-*, the agent gets rights only in these, so they must
# exist.
allowNamespaces: []
# The only namespaces in which the agent may read and write Secrets, so that jobs there can bring
# theirs from the hub. They must exist. Empty is those that allowNamespaces names without a
# pattern, and ["*"] is all.
secretNamespaces: []
# The only kinds that the hub may write, such as [vcjob, configmap, secret]. Empty allows all.
allowKinds: []
# What the hub's Services and claims may do beyond their jobs: node-ports, load-balancers,
# external-ips, named-volumes and admin-access. Empty allows none.
allowPrivileges: []
# Lets the hub's submitters use exec, port-forward and cp on the pods of their namespaces' jobs.
allowExec: false
# The agent's right to pods/exec, by which it puts a job's --workdir into the job's init container.
# Restricted: an admission policy keeps it out of all other containers. That needs Kubernetes 1.30,
# and grants nothing on an older one. Unrestricted: there is no such policy. None: no right.
workdirAccess: Restricted
# Kinds that you have added by a definition, such as {group: example.com, resource: trainers}.
definedKinds: []

# volcano, scheduler-plugins, scheduler-plugins-legacy or none. Empty finds out.
gangScheduler: ""
gangSchedulerName: ""
# The node labels that name network domains, the tightest first, such as
# [example.com/rack, example.com/block]. Empty uses HyperNodes, or else Kueue's Topology.
topologyLabels: []
# Has the hub place jobs as if the cluster had no Kueue, for one that serves only other tenants.
ignoreKueue: false

# text or json
logFormat: json
ports:
  health: 8081
  # 0 serves no metrics.
  metrics: 0
extraArgs: []
# Such as OTEL_EXPORTER_OTLP_ENDPOINT, in a container's form.
env: []
podAnnotations: {}
resources:
  requests: {cpu: 50m, memory: 192Mi}
