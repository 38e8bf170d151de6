{{- if include "gradkeel.enabled" . }}
{{- if include "gradkeel.wanted" (list . (.Values.monitoring).podMonitors "PodMonitor") }}
{{- $labels := merge dict (.Values.monitoring.labels | default dict) (include "gradkeel.labels" . | fromYaml) }}
{{- $interval := .Values.monitoring.interval | default "15s" }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gradkeel.operator" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "gradkeel.selector" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
      interval: {{ $interval }}
      # Its series say which namespace a job is in.
      honorLabels: true
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "gradkeel.prefix" . }}-jobs
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml $labels | nindent 4 }}
spec:
  namespaceSelector:
    {{- with .Values.watchNamespace }}
    matchNames: [{{ quote . }}]
    {{- else }}
    any: true
    {{- end }}
  selector:
    matchExpressions:
      - {key: gradkeel.io/job, operator: Exists}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $interval }}
{{- end }}
{{- end }}
