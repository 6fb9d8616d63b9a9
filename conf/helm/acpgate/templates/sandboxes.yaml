# Owns the sandbox pods, so that they outlive gateways and go with the release.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "acpgate.owner" . }}
  namespace: {{ include "acpgate.sandboxNamespace" . | quote }}
  labels: {{- include "acpgate.labels" . | nindent 4 }}
---
# Put no ingress policy on the gateways. A sandbox proves that it is cut off by failing to reach a
# listener of theirs, and such a policy would fake that.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "acpgate.owner" . }}
  namespace: {{ include "acpgate.sandboxNamespace" . | quote }}
  labels: {{- include "acpgate.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: acpgate-sandbox
      acpgate/owner: {{ include "acpgate.owner" . }}
  # With no egress rule, nothing gets out.
  policyTypes: [Ingress, Egress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}
          podSelector:
            matchLabels: {{- include "acpgate.selector" . | nindent 14 }}
      ports:
        - { protocol: TCP, port: 24818 }
