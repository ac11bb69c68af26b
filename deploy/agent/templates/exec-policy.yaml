{{- if and (include "agent.deliversWorkdirs" .) (eq .Values.workdirAccess "Restricted") (not .Values.allowExec) }}
{{- $name := printf "hyperfed-agent.%s.exec" .Release.Namespace }}
# RBAC can't limit exec to a container, so this does.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        operations: [CONNECT]
        resources: [pods/exec]
  matchConditions:
    - name: by-the-agent
      expression: request.userInfo.username == 'system:serviceaccount:{{ .Release.Namespace }}:{{ .Release.Name }}'
  validations:
    - expression: has(object.container) && object.container == 'hyperfed-workdir'
      message: hyperfed's agent may exec only into the init container hyperfed-workdir
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  policyName: {{ $name }}
  validationActions: [Deny]
{{- end }}
