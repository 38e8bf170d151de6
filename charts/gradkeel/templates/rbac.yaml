{{- if include "gradkeel.enabled" . }}
{{- $dra := has (include "gradkeel.gpuAllocation" .) (list "auto" "dra") }}
{{- $name := include "gradkeel.operator" . }}
{{- $wideName := printf "%s-operator" (include "gradkeel.widePrefix" .) }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $wideName }}
  labels:
    {{- include "gradkeel.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    verbs: [list, watch]
  {{- if $dra }}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices]
    verbs: [list, watch]
  {{- end }}
{{- /* The rules that follow belong to the ClusterRole, or to this Role. */}}
{{- with .Values.watchNamespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $wideName }}
  namespace: {{ quote . }}
  labels:
    {{- include "gradkeel.labels" $ | nindent 4 }}
rules:
{{- end }}
  - apiGroups: [gradkeel.io]
    resources: [trainingjobs]
    verbs: [list, watch, delete]
  # Some clusters ask for the second before a child may block its owner's deletion.
  - apiGroups: [gradkeel.io]
    resources: [trainingjobs/status, trainingjobs/finalizers]
    verbs: [update]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, list, watch, create, patch, delete]
  - apiGroups: [""]
    resources: [services]
    verbs: [get, list, watch, create]
  - apiGroups: [""]
    resources: [secrets]
    verbs: [create]
  # The containers that gradkeel adds must pass them.
  - apiGroups: [""]
    resources: [limitranges, resourcequotas]
    verbs: [list]
  # Only a pod's events say that its volume cannot be mounted.
  - apiGroups: [""]
    resources: [events]
    verbs: [create, list]
  {{- if $dra }}
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch, create, delete]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaimtemplates]
    verbs: [create]
  {{- end }}
  {{- if eq (include "gradkeel.gpuAllocation" .) "auto" }}
  - apiGroups: [""]
    resources: [resourcequotas]
    verbs: [list, watch]
  {{- end }}
  {{- if (.Values.networkPolicy).enabled }}
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gradkeel-operator]
    verbs: [get, update]
{{- $roles := list (dict "name" $wideName) (dict "name" $name "namespace" .Release.Namespace) }}
{{- with .Values.watchNamespace }}{{ $roles = append $roles (dict "name" $wideName "namespace" .) }}{{ end }}
{{- range $roles }}
{{- $kind := empty .namespace | ternary "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml . | nindent 2 }}
  labels:
    {{- include "gradkeel.labels" $ | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ .name }}
subjects:
  - kind: ServiceAccount
    name: {{ $name }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
{{- end }}
