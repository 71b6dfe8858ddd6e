{{- /*
Taking over an install that was made with kustomize must keep what its hosts depend on: the names
and the port that they dial, and the operator's settings. This file makes no object.
*/}}
{{- $namespace := .Release.Namespace }}
{{- $deployment := and .Release.IsInstall (lookup "apps/v1" "Deployment" $namespace "nodemesh") }}
{{- if $deployment }}
{{- $lost := list }}

{{- $old := dict }}
{{- range (first $deployment.spec.template.spec.containers).envFrom }}
{{- with .configMapRef }}
{{- $old = merge $old ((lookup "v1" "ConfigMap" $namespace .name).data | default dict) }}
{{- end }}
{{- end }}
{{- $new := include "nodemesh.settings" . | fromYaml }}
{{- range .Values.extraEnv }}{{ $_ := set $new .name true }}{{ end }}
{{- $values := dict
  "NODEMESH_GATEWAY_URL" "gateway.url"
  "NODEMESH_GATEWAY_USER_URL" "gateway.userUrl"
  "NODEMESH_WATCH_NAMESPACE" "watchNamespaces"
  "NODEMESH_AUTHORITY_SECRET" "authoritySecret"
  "NODEMESH_CERTIFICATE_LIFETIME" "certificateLifetime"
  "NODEMESH_COMMAND_TIMEOUT" "commandTimeout"
}}
{{- range $name, $value := $old }}
{{- if and $value (not (hasKey $new $name)) }}
{{- $lost = append $lost (printf "%s=%s (set %s)" $name $value (get $values $name | default "extraEnv")) }}
{{- end }}
{{- end }}

{{- $urlHost := regexReplaceAll `^https://\[?|\]?(:[0-9]+)?/?$` .Values.gateway.url "" }}
{{- $names := concat .Values.gateway.names (list $urlHost (printf "nodemesh-gateway.%s.svc" $namespace)) }}
{{- range regexFindAll `[^,\s]+` (get $old "NODEMESH_GATEWAY_NAME") -1 }}
{{- if not (has . $names) }}
{{- $lost = append $lost (printf "the gateway's name %s (list it in gateway.names)" .) }}
{{- end }}
{{- end }}

{{- with (lookup "v1" "Service" $namespace "nodemesh-gateway").spec }}
{{- $port := first .ports }}
{{- if ne .type $.Values.gateway.service.type }}
{{- $lost = append $lost (printf "the Service's type (set gateway.service.type=%s)" .type) }}
{{- else if ne (toString $port.port) (include "nodemesh.servicePort" $) }}
{{- $lost = append $lost (printf "the Service's port (set gateway.service.port=%v)" $port.port) }}
{{- else if and (eq .type "NodePort") (ne (toString $port.nodePort) (include "nodemesh.nodePort" $)) }}
{{- $lost = append $lost (printf "the node port (set gateway.service.nodePort=%v)" $port.nodePort) }}
{{- end }}
{{- end }}

{{- with $lost }}
{{- fail (printf "the operator that runs here would lose %s; take it over as it is, and change it by a later upgrade" (join ", and " .)) }}
{{- end }}
{{- end }}
