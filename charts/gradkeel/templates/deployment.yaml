{{- if include "gradkeel.enabled" . }}
{{- $operator := .Values.operator }}
{{- $operatorImage := include "gradkeel.image" (list . $operator.image) }}
{{- $sidecarImage := include "gradkeel.image" (list . .Values.sidecar.image) }}
{{- $replicas := dig "replicas" 1 $operator | int }}
{{- /* Under Istio, Prometheus scrapes the operator, and the operator asks the sidecars, without the proxy. */}}
{{- $istio := dict "traffic.sidecar.istio.io/excludeInboundPorts" "8080" "traffic.sidecar.istio.io/excludeOutboundPorts" "9410" }}
{{- $annotations := mergeOverwrite $istio ($operator.podAnnotations | default dict) }}
{{- if (.Values.monitoring).scrapeAnnotations }}
{{- $annotations = merge dict $annotations (dict "prometheus.io/scrape" "true" "prometheus.io/port" "8080") }}
{{- end }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
spec:
  replicas: {{ $replicas }}
  selector:
    matchLabels:
      {{- include "gradkeel.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "gradkeel.selector" . | fromYaml) ($operator.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        {{- toYaml $annotations | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gradkeel.operator" . }}
      {{- include "gradkeel.placement" . | trim | nindent 6 }}
      topologySpreadConstraints:
        {{- with $operator.topologySpreadConstraints }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          # Or pods that a rollout is about to remove would count.
          matchLabelKeys: [pod-template-hash]
          labelSelector:
            matchLabels:
              {{- include "gradkeel.selector" . | nindent 14 }}
        {{- end }}
      containers:
        - name: operator
          image: {{ quote $operatorImage }}
          imagePullPolicy: {{ $operator.imagePullPolicy }}
          args:
            - --identity
            - $(POD_NAME)_$(POD_UID)
            - --gpu-allocation
            - {{ include "gradkeel.gpuAllocation" . }}
            - --sidecar-image
            - {{ quote $sidecarImage }}
            - --sidecar-settings
            - {{ include "gradkeel.sidecarSettings" . | quote }}
            {{- range .Values.sidecar.imagePullSecrets }}
            - --pull-secret
            - {{ .name | quote }}
            {{- end }}
            {{- with .Values.directRuntimeClass }}
            - --direct-runtime-class
            - {{ quote . }}
            {{- end }}
            {{- if .Values.jobDefaults }}
            - --job-defaults
            - {{ include "gradkeel.jobDefaults" . | quote }}
            {{- end }}
            {{- with .Values.hostPorts }}
            - --host-ports
            - {{ quote . }}
            {{- end }}
            {{- with .Values.watchNamespace }}
            - --watch-namespace
            - {{ quote . }}
            {{- end }}
            {{- if (.Values.monitoring).scrapeAnnotations }}
            - --scrape-annotations
            {{- end }}
            {{- if (.Values.networkPolicy).enabled }}
            - --network-policy
            - {{ include "gradkeel.metricsPeers" . | quote }}
            {{- end }}
          env:
            - {name: POD_NAME, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            - {name: POD_UID, valueFrom: {fieldRef: {fieldPath: metadata.uid}}}
            - name: GRADKEEL_LOG_LEVEL
              value: {{ $operator.logLevel | quote }}
            - name: GRADKEEL_LOG_FORMAT
              value: {{ $operator.logFormat | default "text" }}
            {{- /* Any other image may be too old to read --config, so its settings are passed as flags. */}}
            {{- if eq $sidecarImage (replace "gradkeel-operator" "gradkeel-sidecar" $operatorImage) }}
            - {name: GRADKEEL_SIDECAR_SAME_RELEASE, value: "true"}
            {{- end }}
            {{- range include "gradkeel.clientEnv" . | fromJsonArray }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - name: http
              containerPort: 8080
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources:
            {{- toYaml $operator.resources | nindent 12 }}
          securityContext:
            {{- include "gradkeel.restricted" . | nindent 12 }}
{{- if and $operator.disruptionBudget (gt $replicas 1) }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  # An operator that cannot start must not hold up a drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "gradkeel.selector" . | nindent 6 }}
{{- end }}
{{- end }}
