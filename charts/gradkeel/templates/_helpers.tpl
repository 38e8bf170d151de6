{{/*
`helm upgrade --reuse-values` keeps an older chart's defaults, so any value that the first release lacked may be
absent. Hence (.Values.group).name, and absent means as that release behaved.
*/}}

{{- define "gradkeel.enabled" -}}
{{ if ne (toString .Values.enabled) "false" }}true{{ end }}
{{- end }}

{{- define "gradkeel.prefix" -}}
{{ .Values.fullnameOverride | default .Release.Name | trunc 54 | trimSuffix "-" }}
{{- end }}

{{- define "gradkeel.operator" -}}
{{ include "gradkeel.prefix" . }}-operator
{{- end }}

{{/* For objects outside the release's namespace. Releases that serve one namespace each may share a name. */}}
{{- define "gradkeel.widePrefix" -}}
{{ include "gradkeel.prefix" . }}{{ if .Values.watchNamespace }}-{{ .Release.Namespace }}{{ end }}
{{- end }}

{{- define "gradkeel.gpuAllocation" -}}
{{ .Values.gpuAllocation | default "auto" }}
{{- end }}

{{/* Takes (list $ IMAGE). */}}
{{- define "gradkeel.image" -}}
{{- $values := (first .).Values }}
{{- $image := last . }}
{{- if not (contains "/" $image) }}
{{- with $values.tag }}{{ $image = printf "%s:%s" (regexFind "^[^:@]+" $image) . }}{{ end }}
{{- with $values.registry }}{{ $image = printf "%s/%s" (trimSuffix "/" .) $image }}{{ end }}
{{- else if $values.tag }}
{{- $image = regexReplaceAll "(/gradkeel-(operator|sidecar))(:[^:/@]+)?$" $image (printf "${1}:%v" $values.tag) }}
{{- end }}
{{- $image }}
{{- end }}

{{- define "gradkeel.selector" -}}
app.kubernetes.io/name: gradkeel
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "gradkeel.labels" -}}
{{ include "gradkeel.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "gradkeel.metadata" -}}
name: {{ include "gradkeel.operator" . }}
namespace: {{ .Release.Namespace | quote }}
labels:
  {{- include "gradkeel.labels" . | nindent 2 }}
{{- end }}

{{- define "gradkeel.restricted" -}}
runAsNonRoot: true
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
seccompProfile:
  type: RuntimeDefault
{{- end }}

{{/* What a pod of the operator's image needs in order to start. */}}
{{- define "gradkeel.placement" -}}
{{- range $name := list "imagePullSecrets" "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with get $.Values.operator $name }}
{{ $name }}: {{ toJson . }}
{{- end }}
{{- end }}
{{- end }}

{{/* The variables of a container of the operator's image that say how it reaches the API server, as JSON. */}}
{{- define "gradkeel.clientEnv" -}}
{{- $env := list }}
{{- range $name, $value := dict "HTTPS_PROXY" .Values.operator.httpsProxy "NO_PROXY" .Values.operator.noProxy }}
{{- if $value }}{{ $env = append $env (dict "name" $name "value" (replace "$" "$$" $value)) }}{{ end }}
{{- end }}
{{- concat $env (.Values.operator.env | default list) | default list | toJson }}
{{- end }}

{{/* As an argument. A kubelet would expand $(NAME) there, which is meant for the jobs' pods. */}}
{{- define "gradkeel.jobDefaults" -}}
{{- $text := toJson .Values.jobDefaults }}
{{- if gt (len $text) 32768 }}
{{- fail "jobDefaults: is above 32 KiB as JSON, and each job's status holds a copy; move long values to a ConfigMap" }}
{{- end }}
{{- replace "$" "$$" $text }}
{{- end }}

{{- define "gradkeel.sidecarSettings" -}}
{{- $settings := pick .Values.sidecar "imagePullPolicy" "resources" "securityContext" }}
{{- if eq (.Values.sidecar.logFormat | default "text") "json" }}
{{- $_ := set $settings "env" (list (dict "name" "GRADKEEL_LOG_FORMAT" "value" "json")) }}
{{- end }}
{{- toJson $settings }}
{{- end }}

{{/* Takes (list $ SETTING KIND), and is not empty if objects of that kind of the Prometheus Operator are wanted. */}}
{{- define "gradkeel.wanted" -}}
{{- $setting := index . 1 | toString }}
{{- $served := (first .).Capabilities.APIVersions.Has (print "monitoring.coreos.com/v1/" (last .)) }}
{{- if or (eq $setting "true") (and (eq $setting "auto") $served) }}true{{ end }}
{{- end }}

{{/* Who may reach a job's metrics port, as JSON. The operator asks there which GPUs a pod has got. */}}
{{- define "gradkeel.metricsPeers" -}}
{{- $namespace := dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace) }}
{{- $pods := dict "matchLabels" (include "gradkeel.selector" . | fromYaml) }}
{{- prepend (.Values.networkPolicy.metricsFrom | default list) (dict "namespaceSelector" $namespace "podSelector" $pods) | toJson }}
{{- end }}
