{{- define "agent.selector" -}}
app.kubernetes.io/name: hyperfed-agent
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "agent.labels" -}}
{{ include "agent.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* A cluster may hold the agents of several hubs, each in its own namespace. */}}
{{- define "agent.role" -}}
hyperfed-agent:{{ .Release.Namespace }}
{{- end }}

{{- define "agent.subjects" -}}
subjects:
  - kind: ServiceAccount
    name: {{ .Release.Name }}
    namespace: {{ .Release.Namespace }}
{{- end }}

{{/* Where it has rights on Secrets, with commas between, or "*". */}}
{{- define "agent.secretNamespaces" -}}
{{- $named := list }}
{{- range .Values.allowNamespaces }}{{ if not (contains "*" .) }}{{ $named = append $named . }}{{ end }}{{ end }}
{{- if not (has "*" .Values.secretNamespaces) }}
{{- join "," (.Values.secretNamespaces | default $named) }}
{{- else if and $named (eq (len $named) (len .Values.allowNamespaces)) }}
{{- join "," $named }}
{{- else }}*{{ end }}
{{- end }}

{{/* Empty unless it gets pods/exec for that. A ValidatingAdmissionPolicy needs Kubernetes 1.30. */}}
{{- define "agent.deliversWorkdirs" -}}
{{- $access := .Values.workdirAccess }}
{{- if or (eq $access "Unrestricted") (and (eq $access "Restricted") (semverCompare ">=1.30.0-0" .Capabilities.KubeVersion.Version)) }}true{{ end }}
{{- end }}

{{/* Takes the root, the end of a ClusterRole's name, and a namespace or nothing. */}}
{{- define "agent.binding" }}
{{- $root := first . }}
{{- $role := printf "%s:%s" (include "agent.role" $root) (index . 1) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ if last . }}RoleBinding{{ else }}ClusterRoleBinding{{ end }}
metadata:
  name: {{ $role }}
  {{- with last . }}
  namespace: {{ quote . }}
  {{- end }}
  labels: {{- include "agent.labels" $root | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote $role }}}
{{ include "agent.subjects" $root }}
{{- end }}

{{/* A rule for each allowed kind of a section of kinds.yaml. Takes the root, the section and the verbs. */}}
{{- define "agent.rules" -}}
{{- $values := (first .).Values }}
{{- $section := index . 1 }}
{{- $verbs := last . }}
{{- $kinds := ternary $values.definedKinds list (eq $section "workloads") }}
{{- range $key, $kind := get ((first .).Files.Get "kinds.yaml" | fromYaml) $section }}
{{- if or (not $values.allowKinds) (has $key $values.allowKinds) }}
{{- $kinds = append $kinds $kind }}
{{- end }}
{{- end }}
{{- range $kinds }}
  - apiGroups: [{{ quote .group }}]
    resources: [{{ .resource }}]
    verbs: [{{ $verbs }}]
{{- end }}
{{- end }}
