{{- if include "gradkeel.enabled" . }}
{{- /* The operator's own. No selector can say "pods of the same job", so the operator makes one for each job. */}}
{{- if (.Values.networkPolicy).enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gradkeel.selector" . | nindent 6 }}
  policyTypes: [Ingress]
  {{- /* A rule with nobody in `from` would admit everybody. */}}
  {{- with .Values.networkPolicy.metricsFrom }}
  ingress:
    - ports: [{protocol: TCP, port: 8080}]
      from:
        {{- toYaml . | nindent 8 }}
  {{- end }}
{{- end }}
{{- end }}
