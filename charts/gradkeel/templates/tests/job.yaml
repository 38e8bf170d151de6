{{- if include "gradkeel.enabled" . }}
{{- /* `helm test`: a job of two pods sums a number, and a pod waits for its status to say so. */}}
{{- $name := printf "%s-test" (include "gradkeel.prefix" .) }}
{{- $namespace := .Values.watchNamespace | default .Release.Namespace }}
{{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: gradkeel.io/v1alpha1
kind: TrainingJob
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  # They may name a queue or a volume that only the teams' namespaces have.
  labels: {gradkeel.io/job-defaults: "false"}
  annotations: {{ toJson $hook }}
spec:
  workers:
    - {cpuRanks: 1, replicas: 2}
  backoffLimit: 0
  activeDeadlineSeconds: 900
  template:
    spec:
      automountServiceAccountToken: false
      {{- with .Values.operator.nodeSelector }}
      nodeSelector: {{ toJson . }}
      {{- end }}
      {{- with .Values.operator.tolerations }}
      tolerations: {{ toJson . }}
      {{- end }}
      containers:
        - name: trainer
          image: {{ include "gradkeel.image" (list . .Values.sidecar.image) | quote }}
          imagePullPolicy: {{ .Values.sidecar.imagePullPolicy }}
          command: [/opt/gradkeel/bin/gradkeel-sidecar, self-test]
          resources: {{ toJson .Values.sidecar.resources }}
          securityContext:
            {{- include "gradkeel.restricted" . | nindent 12 }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  annotations: {{ toJson $hook }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  annotations: {{ toJson $hook }}
rules:
  - apiGroups: [gradkeel.io]
    resources: [trainingjobs]
    resourceNames: [{{ $name }}]
    verbs: [get]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
  namespace: {{ quote $namespace }}
  annotations: {{ toJson $hook }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    # Istio's proxy could keep the pod from ending.
    sidecar.istio.io/inject: "false"
  annotations:
    {{- merge (dict "helm.sh/hook-weight" "1") $hook | toYaml | nindent 4 }}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 900
  serviceAccountName: {{ $name }}
  {{- include "gradkeel.placement" . | trim | nindent 2 }}
  containers:
    - name: wait
      image: {{ include "gradkeel.image" (list . .Values.operator.image) | quote }}
      imagePullPolicy: {{ .Values.operator.imagePullPolicy }}
      args: [wait, {{ quote $namespace }}, {{ $name }}]
      env: {{ include "gradkeel.clientEnv" . }}
      resources: {{ toJson .Values.operator.resources }}
      securityContext:
        {{- include "gradkeel.restricted" . | nindent 8 }}
{{- end }}
