{{- define "acpgate.selector" -}}
app.kubernetes.io/name: acpgate
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "acpgate.labels" -}}
{{ include "acpgate.selector" . }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "acpgate.image" -}}
{{ required "image.repository is required" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "acpgate.owner" -}}
{{ .Release.Name }}-sandboxes
{{- end }}

{{- define "acpgate.sandboxNamespace" -}}
{{ .Values.sandboxNamespace | default .Release.Namespace }}
{{- end }}

{{- define "acpgate.config" -}}
{{- $kubernetes := dict
  "namespace" (include "acpgate.sandboxNamespace" .)
  "image" (include "acpgate.image" .)
  "owner" (include "acpgate.owner" .)
  "require_isolation" .Values.requireIsolation }}
{{- with .Values.podTemplate }}
  {{- $_ := set $kubernetes "pod_template" (kindIs "string" . | ternary . (toJson .)) }}
{{- end }}
{{- $cluster := dict
  "database_url" (dict "env" "DATABASE_URL")
  "secret" (dict "env" "CLUSTER_SECRET")
  "snapshots" (required "snapshots is required, as in s3://bucket/prefix" .Values.snapshots)
  "listen" (print .Values.bindAddress ":7070")
  "advertise" (dict "env" "POD_IP") }}
{{- /* data_dir lies below the emptyDir, which is root's: the gateway must own it to set its mode. */}}
{{- $config := mustMergeOverwrite (deepCopy (.Values.config | default dict)) (dict
  "listen" (print .Values.bindAddress ":8080")
  "behind_tls_proxy" true
  "data_dir" "/data/gateway"
  "cluster" $cluster
  "sandbox" (dict "backend" "kubernetes" "max_agents" .Values.maxAgents "kubernetes" $kubernetes)) }}
{{- include "acpgate.toml" (list "" $config) | trim }}
{{- end }}

{{/*
Helm reads every number as a float, and its toToml can write 2 as 2.0, which the gateway refuses.
So these write the TOML, with scalars as JSON has them. Takes a table's prefix and the table.
*/}}
{{- define "acpgate.toml" }}
{{- $prefix := first . }}
{{- range $key, $value := last . }}
{{- if not (or (kindIs "map" $value) (kindIs "invalid" $value)) }}
{{ toJson $key }} = {{ include "acpgate.tomlValue" $value }}
{{- end }}
{{- end }}
{{- range $key, $value := last . }}
{{- if kindIs "map" $value }}
[{{ $prefix }}{{ toJson $key }}]
{{- include "acpgate.toml" (list (print $prefix (toJson $key) ".") $value) }}
{{- end }}
{{- end }}
{{- end }}

{{- define "acpgate.tomlValue" }}
{{- $parts := list }}
{{- if kindIs "map" . }}
  {{- range $key, $value := . }}
    {{- if not (kindIs "invalid" $value) }}
      {{- $parts = append $parts (print (toJson $key) " = " (include "acpgate.tomlValue" $value)) }}
    {{- end }}
  {{- end }}
  {{- print "{ " (join ", " $parts) " }" }}
{{- else if kindIs "slice" . }}
  {{- range . }}{{ $parts = append $parts (include "acpgate.tomlValue" .) }}{{ end }}
  {{- print "[" (join ", " $parts) "]" }}
{{- else }}
  {{- toJson . }}
{{- end }}
{{- end }}
