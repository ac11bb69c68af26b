{{- $role := printf "hyperfed:%s:%s" .Release.Namespace .Release.Name }}
{{- $labels := include "hub.labels" (list . "hub") | nindent 4 }}
{{- $bridge := include "hub.nameOf" (list . "controller") }}
{{- $namespaced := .Values.bridge.definedKinds }}
{{- $global := list }}
{{- $following := .Files.Get "following.yaml" | fromYaml }}
{{- range include "hub.kinds" . | splitList "," | compact }}
{{- if eq . "batchjob" }}
{{- $namespaced = append $namespaced (dict "group" "batch" "resource" "jobs") }}
{{- else if not (hasKey $following .) }}
{{- $spec := ($.Files.Get (printf "kinds/%s.yaml" .) | fromYaml).spec }}
{{- $kind := dict "group" $spec.group "resource" $spec.names.plural }}
{{- if eq $spec.scope "Cluster" }}{{ $global = append $global $kind }}{{ else }}{{ $namespaced = append $namespaced $kind }}{{ end }}
{{- end }}
{{- end }}

{{- define "hub.bridgeRules" }}
{{- range . }}
  - apiGroups: [{{ .group }}]
    resources: [{{ .resource }}]
    verbs: [get, list, watch, patch]
  - apiGroups: [{{ .group }}]
    resources: [{{ .resource }}/status]
    verbs: [patch]
{{- end }}
{{- end }}

{{- /* Takes the kinds that follow jobs, and whether those with a namespace are meant. */}}
{{- define "hub.followingRules" }}
{{- $namespaced := last . }}
{{- range first . }}
{{- if eq .namespaced $namespaced }}
  - apiGroups: [{{ quote .group }}]
    resources: [{{ .resource }}]
    verbs: [get, list, watch]
{{- end }}
{{- end }}
{{- end }}

{{- /* Takes the root, a ClusterRole, an account, and a namespace or nothing. */}}
{{- define "hub.binding" }}
{{- $root := first . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if last . }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ index . 1 }}
  {{- with last . }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "hub.labels" (list $root "hub") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ index . 1 | quote }}}
subjects:
  - {kind: ServiceAccount, name: {{ index . 2 }}, namespace: {{ $root.Release.Namespace }}}
{{- end }}
{{- range include "hub.parts" . | splitList "," }}
---
apiVersion: v1
kind: ServiceAccount
{{ include "hub.metadata" (list $ .) }}
{{- end }}
{{- if .Values.tokenReview }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}:reviews
  labels: {{- $labels }}
rules:
  - apiGroups: [authentication.k8s.io]
    resources: [tokenreviews]
    verbs: [create]
{{- include "hub.binding" (list . (print $role ":reviews") (include "hub.nameOf" (list . "api")) "") }}
{{- end }}
{{- if or $global $namespaced }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}
  labels: {{- $labels }}
rules:
  # Its UID tells this cluster from another.
  - apiGroups: [""]
    resources: [namespaces]
    resourceNames: [kube-system]
    verbs: [get]
  {{- if $namespaced }}
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [get, list, watch]
  {{- include "hub.followingRules" (list $following false) }}
  {{- end }}
  {{- include "hub.bridgeRules" $global }}
{{- include "hub.binding" (list . $role $bridge "") }}
{{- end }}
{{- if $global }}
---
# The Events of an object without a namespace go to `default`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}:events
  labels: {{- $labels }}
rules:
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
{{- include "hub.binding" (list . (print $role ":events") $bridge "default") }}
{{- end }}
{{- if $namespaced }}
---
# What it does in a namespace from which it takes objects.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}:bridge
  labels: {{- $labels }}
rules:
  - apiGroups: [""]
    resources: [configmaps, serviceaccounts]
    verbs: [get, list, watch]
  {{- include "hub.followingRules" (list $following true) }}
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- include "hub.bridgeRules" $namespaced }}
{{- range .Values.bridge.namespaces | default (list "") }}
{{- include "hub.binding" (list $ (print $role ":bridge") $bridge .) }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $role }}:secrets
  labels: {{- $labels }}
rules:
  - apiGroups: [""]
    resources: [secrets]
    verbs: [get, list, watch]
{{- $named := .Values.bridge.secretNamespaces }}
{{- range ternary (.Values.bridge.namespaces | default (list "")) ($named | default .Values.bridge.namespaces) (has "*" $named) }}
{{- include "hub.binding" (list $ (print $role ":secrets") $bridge .) }}
{{- end }}
{{- end }}
