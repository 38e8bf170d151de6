{{- define "gradkeel.operator" -}}
{{ .Release.Name | trunc 54 | trimSuffix "-" }}-operator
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
