apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "openenvvm.metadata" . | nindent 2 }}
---
# Pods find their peers among the Service's endpoints.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  {{- include "openenvvm.metadata" . | nindent 2 }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  {{- include "openenvvm.metadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ include "openenvvm.name" . }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "openenvvm.name" . }}, namespace: {{ .Release.Namespace | quote }}}
