{{- if include "gradkeel.enabled" . }}
{{- if .Values.aggregateRoles }}
{{- $read := list "get" "list" "watch" }}
{{- range $role, $verbs := dict "view" $read "edit" (concat $read (list "create" "update" "patch" "delete" "deletecollection")) }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gradkeel.widePrefix" $ }}-{{ $role }}
  labels:
    {{- include "gradkeel.labels" $ | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-{{ $role }}: "true"
rules:
  - apiGroups: [gradkeel.io]
    resources: [trainingjobs]
    verbs: {{ toJson $verbs }}
  # The status holds the GPU reservations, so only the operator writes it.
  - apiGroups: [gradkeel.io]
    resources: [trainingjobs/status]
    verbs: [get]
{{- end }}
{{- end }}
{{- end }}
