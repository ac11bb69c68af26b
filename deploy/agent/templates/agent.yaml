{{- $deployment := eq .Values.kind "Deployment" }}
{{- $token := .Values.joinTokenSecret | default (and .Values.joinToken (print .Release.Name "-join")) }}
{{- $_ := required "set hubs to the hub's HOST:PORT; `hyperfed cluster join --image IMAGE` prints the whole command" (join "" .Values.hubs) }}
{{- if and .Values.stateClaim (not (and $deployment (eq (int .Values.replicas) 1))) }}
{{- fail "stateClaim needs kind=Deployment and replicas=1: agents can't share a state folder" }}
{{- end }}
{{- range .Values.allowNamespaces }}
{{- if regexMatch (printf "^%s$" (replace "*" ".*" .)) $.Release.Namespace }}
{{- fail (printf "allowNamespaces: %s covers the agent's own namespace, where a job could read its credential" .) }}
{{- end }}
{{- end }}
{{- $allowed := printf "^(%s)$" (.Values.allowNamespaces | default (list "*") | join "|" | replace "*" ".*") }}
{{- range without (.Values.secretNamespaces | default list) "*" }}
{{- if or (eq . $.Release.Namespace) (not (regexMatch $allowed .)) }}
{{- fail (printf "secretNamespaces: no job may run in %s; it is the agent's own, or outside allowNamespaces" .) }}
{{- end }}
{{- end -}}
apiVersion: apps/v1
kind: {{ .Values.kind }}
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "agent.labels" . | nindent 4 }}
spec:
  {{- if $deployment }}
  replicas: {{ .Values.replicas }}
  strategy:
    type: {{ if .Values.stateClaim }}Recreate{{ else }}RollingUpdate{{ end }}
  {{- else }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  {{- end }}
  selector:
    matchLabels: {{- include "agent.selector" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "agent.labels" . | nindent 8 }}
      annotations:
        # An agent reads its token when it starts, so a new one needs new pods.
        checksum/join-token: {{ sha256sum .Values.joinToken | trunc 16 | quote }}
        {{- with .Values.podAnnotations }}{{ toYaml . | nindent 8 }}{{ end }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      enableServiceLinks: false
      {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "imagePullSecrets" }}
      {{- with get $.Values $field }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if $deployment }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "agent.selector" . | nindent 14 }}
      {{- end }}
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: agent
          image: {{ quote .Values.image }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          args:
            - agent
            {{- range .Values.hubs }}
            - --hub
            - {{ quote . }}
            {{- end }}
            - --state-dir=/var/lib/hyperfed/state
            - --bundle-cache=/var/cache/hyperfed
            - --lease-namespace={{ .Release.Namespace }}
            {{- if $token }}
            - --join-token-file=/etc/hyperfed/join/token
            {{- end }}
            {{- range .Values.allowNamespaces }}
            - --allow-namespace={{ . }}
            {{- end }}
            - --secret-namespaces={{ include "agent.secretNamespaces" . }}
            {{- range .Values.allowKinds }}
            - --allow-kind={{ . }}
            {{- end }}
            {{- range .Values.allowPrivileges }}
            - --allow-privilege={{ . }}
            {{- end }}
            {{- if .Values.allowExec }}
            - --allow-exec
            {{- end }}
            {{- range .Values.topologyLabels }}
            - --topology-label={{ . }}
            {{- end }}
            {{- if .Values.ignoreKueue }}
            - --ignore-kueue
            {{- end }}
            {{- with .Values.gangScheduler }}
            - --gang-scheduler={{ . }}
            {{- end }}
            {{- with .Values.gangSchedulerName }}
            - --gang-scheduler-name={{ . }}
            {{- end }}
            - --health-listen=0.0.0.0:{{ .Values.ports.health }}
            {{- with .Values.ports.metrics }}
            - --metrics-listen=0.0.0.0:{{ . }}
            {{- end }}
            - --log-format={{ .Values.logFormat }}
            {{- range .Values.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- with .Values.env }}
          env: {{ toJson . }}
          {{- end }}
          ports:
            - {name: health, containerPort: {{ .Values.ports.health }}}
            {{- with .Values.ports.metrics }}
            - {name: metrics, containerPort: {{ . }}}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: health}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: health}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: health}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/hyperfed}
            - {name: bundles, mountPath: /var/cache/hyperfed}
            - {name: scratch, mountPath: /tmp}
            {{- if $token }}
            - {name: join, mountPath: /etc/hyperfed/join, readOnly: true}
            {{- end }}
      volumes:
        - name: state
          {{- with .Values.stateClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        # The agent keeps it under 2 GiB.
        - name: bundles
          emptyDir: {sizeLimit: 3Gi}
        - name: scratch
          emptyDir: {}
        {{- with $token }}
        - name: join
          secret: {secretName: {{ quote . }}, defaultMode: 0440}
        {{- end }}
