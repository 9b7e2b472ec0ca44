{{- if not .Values.auth.existingSecret }}
{{- /* An upgrade keeps the values, or old and new pods would refuse each other. */}}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "openenvvm.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "openenvvm.metadata" . | nindent 2 }}
data:
  {{- range $key := list "token" "peer-key" }}
  {{ $key }}: {{ get $kept $key | default (randAlphaNum 40 | b64enc) }}
  {{- end }}
{{- end }}
