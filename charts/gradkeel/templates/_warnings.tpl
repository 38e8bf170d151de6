{{/*
A line for each value that is set and does nothing, for NOTES.txt. They are not refused, because releases have them.
A default gives no warning. A template cannot read values.yaml, so the defaults that matter are repeated here.
*/}}
{{- define "gradkeel.warnings" -}}
{{- $monitoring := .Values.monitoring | default dict }}
{{- $dashboards := .Values.dashboards | default dict }}
{{- $policy := .Values.networkPolicy | default dict }}
{{- $why := dict }}

{{- range $name := list "registry" "tag" }}
{{- $without := dict "Values" (omit $.Values $name) }}
{{- $used := false }}
{{- range list $.Values.operator.image $.Values.sidecar.image }}
{{- $image := include "gradkeel.image" (list $ .) }}
{{- /* A tag that an image already has still counts as used. */}}
{{- $hasTag := and (eq $name "tag") (hasSuffix (print ":" $.Values.tag) $image) }}
{{- if or $hasTag (ne $image (include "gradkeel.image" (list $without .))) }}{{ $used = true }}{{ end }}
{{- end }}
{{- if and (get $.Values $name) (not $used) }}
{{- $_ := set $why $name "operator.image and sidecar.image are both used as they are written" }}
{{- end }}
{{- end }}

{{- range $label, $own := include "gradkeel.selector" . | fromYaml }}
{{- if ne (dig $label $own ($.Values.operator.podLabels | default dict)) $own }}
{{- $_ := set $why (print "operator.podLabels." $label) "the chart selects the operator's pods by that label" }}
{{- end }}
{{- end }}

{{- if and (eq (include "gradkeel.gpuAllocation" .) "devicePlugin") (eq (.Values.sidecar.logFormat | default "") "json") }}
{{- $_ := set $why "sidecar.logFormat, for workers with GPUs," "under devicePlugin their sidecar runs in the trainer's container" }}
{{- end }}

{{- if and .Values.directRuntimeClass (ne (include "gradkeel.gpuAllocation" .) "direct") }}
{{- $_ := set $why "directRuntimeClass" "gpuAllocation is not direct" }}
{{- end }}

{{- $monitors := include "gradkeel.wanted" (list . $monitoring.podMonitors "PodMonitor") }}
{{- $alerts := include "gradkeel.wanted" (list . $monitoring.alerts "PrometheusRule") }}
{{- if and (not $monitors) (ne ($monitoring.interval | default "15s") "15s") }}
{{- $_ := set $why "monitoring.interval" "no PodMonitor is made (see monitoring.podMonitors)" }}
{{- end }}
{{- if and (not $alerts) $monitoring.disabledAlerts }}
{{- $_ := set $why "monitoring.disabledAlerts" "no alerts are made (see monitoring.alerts)" }}
{{- end }}
{{- if and (not $monitors) (not $alerts) $monitoring.labels }}
{{- $_ := set $why "monitoring.labels" "no PodMonitor and no alerts are made (see monitoring.podMonitors)" }}
{{- end }}

{{- if not $dashboards.enabled }}
{{- range $name, $default := dict "namespace" "" "annotations" dict "labels" (dict "grafana_dashboard" "1") }}
{{- if and (get $dashboards $name) (not (deepEqual (get $dashboards $name) $default)) }}
{{- $_ := set $why (print "dashboards." $name) "dashboards.enabled is false" }}
{{- end }}
{{- end }}
{{- end }}

{{- $prometheus := fromYamlArray "[{namespaceSelector: {}, podSelector: {matchLabels: {app.kubernetes.io/name: prometheus}}}]" }}
{{- if and (not $policy.enabled) $policy.metricsFrom (not (deepEqual $policy.metricsFrom $prometheus)) }}
{{- $_ := set $why "networkPolicy.metricsFrom" "networkPolicy.enabled is false" }}
{{- end }}

{{- range $name, $cause := $why }}
Warning: {{ $name }} has no effect, since {{ $cause }}.
{{- end }}
{{- end }}
