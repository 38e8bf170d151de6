apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
rules:
  - apiGroups: [gradkeel.io]
    resources: [trainingjobs]
    verbs: [list, watch]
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
    resources: [secrets, events]
    verbs: [create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list, watch]
  {{- if has (include "gradkeel.gpuAllocation" .) (list "auto" "dra") }}
  - apiGroups: [resource.k8s.io]
    resources: [deviceclasses, resourceslices]
    verbs: [list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceclaims]
    verbs: [get, list, watch, create]
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
rules:
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [create]
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [gradkeel-operator]
    verbs: [get, update]
{{- range $kind := list "ClusterRole" "Role" }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- include "gradkeel.metadata" $ | nindent 2 }}
  {{- if eq $kind "Role" }}
  namespace: {{ $.Release.Namespace }}
  {{- end }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ include "gradkeel.operator" $ }}
subjects:
  - kind: ServiceAccount
    name: {{ include "gradkeel.operator" $ }}
    namespace: {{ $.Release.Namespace }}
{{- end }}
