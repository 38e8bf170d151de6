apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gradkeel.metadata" . | nindent 2 }}
  namespace: {{ .Release.Namespace }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "gradkeel.selector" . | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gradkeel.selector" . | nindent 8 }}
    spec:
      serviceAccountName: {{ include "gradkeel.operator" . }}
      containers:
        - name: operator
          image: {{ required "operator.image is empty" .Values.operator.image | quote }}
          imagePullPolicy: {{ .Values.operator.imagePullPolicy }}
          args:
            - --gpu-allocation
            - {{ include "gradkeel.gpuAllocation" . }}
            - --sidecar-image
            - {{ required "sidecar.image is empty" .Values.sidecar.image | quote }}
            - --sidecar-settings
            - {{ pick .Values.sidecar "imagePullPolicy" "resources" "securityContext" | toJson | quote }}
          env:
            - name: GRADKEEL_LOG_LEVEL
              value: {{ .Values.operator.logLevel | quote }}
          ports:
            - name: http
              containerPort: 8080
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 1
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
          resources:
            {{- toYaml .Values.operator.resources | nindent 12 }}
          securityContext:
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
            seccompProfile:
              type: RuntimeDefault
