{{- $known := list }}
{{- range .Files.Get "kinds.yaml" | fromYaml }}{{ $known = concat $known (keys .) }}{{ end }}
{{- range .Values.allowKinds }}
{{- if not (or (has . $known) (contains "." .)) }}
{{- fail (printf "allowKinds: %s is neither a defined KIND.GROUP nor one of %s" . (sortAlpha $known | join ", ")) }}
{{- end }}
{{- end }}
{{- /* RBAC knows no patterns, so with one it is the agent alone that keeps to the list. */}}
{{- $namespaces := ternary list .Values.allowNamespaces (contains "*" (join "" .Values.allowNamespaces)) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "agent.labels" . | nindent 4 }}
---
# What it watches throughout the cluster, and the objects that have no namespace.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "agent.role" . }}
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes, pods, persistentvolumeclaims]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [namespaces]
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, devicetaintrules, resourceclaims, resourceclaimtemplates, resourceslices]
    verbs: [list, watch]
  - apiGroups: [topology.volcano.sh]
    resources: [hypernodes]
    verbs: [list, watch]
  - apiGroups: [kueue.x-k8s.io]
    resources: [topologies]
    verbs: [list, watch]
  {{- if not .Values.ignoreKueue }}
  - apiGroups: [kueue.x-k8s.io]
    resources: [clusterqueues, cohorts, localqueues, resourceflavors, workloadpriorityclasses, workloads]
    verbs: [list, watch]
  {{- end }}
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.volcano.sh]
    resources: [queues]
    verbs: [get, list, watch]
  {{- if and .Values.allowKinds (not (has "vcjob" .Values.allowKinds)) }}
  - apiGroups: [batch.volcano.sh]
    resources: [jobs]
    verbs: [list, watch]
  {{- end }}
  {{- $kinds := .Values.allowKinds }}
  {{- if or (not $kinds) (has "trainjob" $kinds) (has "trainjob.trainer.kubeflow.org" $kinds) }}
  # The runtimes that TrainJobs name, and the CRD, whose fields differ between Trainer's releases.
  - apiGroups: [trainer.kubeflow.org]
    resources: [clustertrainingruntimes, trainingruntimes]
    verbs: [list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    resourceNames: [trainjobs.trainer.kubeflow.org]
    verbs: [list, watch]
  {{- end }}
  {{- if and (has "rayjob" $kinds) (not (has "raycluster" $kinds)) }}
  # For a RayJob's clusterSelector.
  - apiGroups: [ray.io]
    resources: [rayclusters]
    verbs: [list, watch]
  {{- end }}
  {{- include "agent.rules" (list . "workloads" "list, watch") }}
  {{- include "agent.rules" (list . "fixtures" "create, update, delete") }}
  {{- include "agent.rules" (list . "optionalGlobal" "get, list, watch, create, update, delete") }}
  {{- if not $namespaces }}
  {{- include "agent.rules" (list . "namespaces" "create, update") }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "agent.role" . }}
  labels: {{- include "agent.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ include "agent.role" . | quote }}}
{{ include "agent.subjects" . }}
---
# What it does in a namespace where jobs run.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "agent.role" . }}:jobs
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  # Only for dry runs, which have no verb of their own.
  - apiGroups: [""]
    resources: [pods]
    verbs: [create]
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list]
  - apiGroups: [""]
    resources: [pods/log]
    verbs: [get]
  {{- if .Values.allowExec }}
  # For users' exec, port-forward and cp. Newer API servers ask for both verbs.
  - apiGroups: [""]
    resources: [pods/exec, pods/portforward]
    verbs: [get, create]
  {{- end }}
  - apiGroups: [""]
    resources: [events]
    verbs: [list]
  - apiGroups: [""]
    resources: [configmaps, serviceaccounts]
    verbs: [get, list, watch]
  - apiGroups: [scheduling.volcano.sh, scheduling.x-k8s.io, scheduling.sigs.k8s.io]
    resources: [podgroups]
    verbs: [get, create, patch, delete]
  {{- if include "agent.deliversWorkdirs" . }}
  # To put a job's workdir into its init container. See exec-policy.yaml.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  {{- end }}
  {{- $allowed := .Values.allowKinds }}
  {{- if or (not $allowed) (has "vcjob" $allowed) }}
  # For a HyperJob's process groups.
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create, update, delete]
  {{- end }}
  {{- $needs := list }}
  {{- range $key, $kind := (.Files.Get "kinds.yaml" | fromYaml).workloads }}
  {{- if or (not $allowed) (has $key $allowed) }}{{ $needs = concat $needs $kind.needs }}{{ end }}
  {{- end }}
  {{- if has "claims" $needs }}
  # The claims that a job describes, which outlast its attempts.
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get, create, delete]
  {{- end }}
  {{- if has "progress" $needs }}
  # To tell a Job what its earlier attempts have finished.
  - apiGroups: [batch]
    resources: [jobs/status]
    verbs: [patch]
  {{- end }}
  # To lift the scheduling gates from the pods of partitions, and from those that an autoscaler adds.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  {{- include "agent.rules" (list . "dependencies" "create, update, delete") }}
  {{- include "agent.rules" (list . "optional" "get, list, watch, create, update, delete") }}
  {{- include "agent.rules" (list . "workloads" "get, create, patch, delete") }}
{{- range $namespaces | default (list "") }}
{{- include "agent.binding" (list $ "jobs" .) }}
{{- end }}
---
# RBAC can't limit a rule to the agent's own Secrets, so this is bound only where the owner says.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "agent.role" . }}:secrets
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch]
  {{- include "agent.rules" (list . "secrets" "create, update, delete") }}
{{- range include "agent.secretNamespaces" . | splitList "," | compact }}
{{- include "agent.binding" (list $ "secrets" (trimAll "*" .)) }}
{{- end }}
---
# The Lease by which the pods choose a leader, the Secret in which they share their identity, and
# the ConfigMaps of their journal.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "agent.labels" . | nindent 4 }}
rules:
  {{- range $group, $resource := dict "coordination.k8s.io" "leases" "" "secrets" }}
  - apiGroups: [{{ quote $group }}]
    resources: [{{ $resource }}]
    verbs: [create]
  - apiGroups: [{{ quote $group }}]
    resources: [{{ $resource }}]
    resourceNames: [hyperfed-agent]
    verbs: [get, update]
  {{- end }}
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [list, create, update, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "agent.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ .Release.Name }}}
{{ include "agent.subjects" . }}
