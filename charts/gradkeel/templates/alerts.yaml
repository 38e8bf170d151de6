{{- if include "gradkeel.enabled" . }}
{{- if include "gradkeel.wanted" (list . (.Values.monitoring).alerts "PrometheusRule") }}
{{- /* Another release's leader must not stand in for this one's. */}}
{{- $own := printf "gradkeel_operator_leader{namespace=%q}" .Release.Namespace }}
{{- $group := first (.Files.Get "rules/alerts.yaml" | replace "gradkeel_operator_leader" $own | fromYaml).groups }}
{{- $disabled := .Values.monitoring.disabledAlerts | default list }}
{{- $names := list }}
{{- $rules := list }}
{{- range $group.rules }}
{{- $names = append $names .alert }}
{{- if not (has .alert $disabled) }}{{ $rules = append $rules . }}{{ end }}
{{- end }}
{{- range $disabled }}
{{- if not (has . $names) }}
{{- fail (printf "monitoring.disabledAlerts: there is no alert %s; there are %s" . (join ", " $names)) }}
{{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gradkeel.prefix" . }}-alerts
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge dict (.Values.monitoring.labels | default dict) (include "gradkeel.labels" . | fromYaml) | toYaml | nindent 4 }}
spec:
  groups:
    {{- list (set $group "rules" $rules) | toYaml | nindent 4 }}
{{- end }}
{{- end }}
