apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "openenvvm.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "openenvvm.selector" . | nindent 6 }}
