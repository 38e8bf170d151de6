{{- define "gradkeel.operator" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
{{- end }}

{{- define "gradkeel.gpuAllocation" -}}
{{- $value := .Values.gpuAllocation | default "auto" | toString }}
{{- if not (has $value (list "auto" "dra" "devicePlugin" "direct")) }}
{{- fail (printf "gpuAllocation must be dra, devicePlugin, direct or auto, not %s" $value) }}
{{- end }}
{{- $value }}
{{- end }}

{{- define "gradkeel.selector" -}}
app.kubernetes.io/name: gradkeel
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gradkeel.metadata" -}}
name: {{ include "gradkeel.operator" . }}
labels:
  {{- include "gradkeel.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}
