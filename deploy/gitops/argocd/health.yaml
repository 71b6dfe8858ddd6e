# A patch for Argo CD's own ConfigMap: one health check for every nodemesh kind.
# Only the key `resource.customizations` takes a wildcard; if you already use it, add to it.
apiVersion: v1
kind: ConfigMap
metadata: {name: argocd-cm, namespace: argocd}
data:
  resource.customizations: |
    "nodemesh.io/*":
      health.lua: |
        local status = obj.status or {}
        local conditions = {}
        for _, condition in ipairs(status.conditions or {}) do
          conditions[condition.type] = condition
        end
        local function holds(name)
          return conditions[name] ~= nil and conditions[name].status == "True"
        end

        local ready = conditions.Ready
        if ready == nil or status.observedGeneration ~= obj.metadata.generation then
          return {status = "Progressing", message = "the operator has not seen this spec yet"}
        end

        -- A failed host is retried, so its object is Reconciling too. So is a job that misses runs.
        local failed = {
          ApplyFailed = true, NodesFailed = true, NodeUnreachable = true, ScheduleMissed = true
        }
        local health = "Degraded"
        if holds("Stalled") then
          return {status = "Degraded", message = conditions.Stalled.message}
        elseif obj.spec.suspend or ready.reason == "Suspended" then
          health = "Suspended"
        elseif holds("Ready") then
          health = "Healthy"
        elseif ready.reason == "NoNodes" or (holds("Reconciling") and not failed[ready.reason]) then
          health = "Progressing"
        end
        return {status = health, message = ready.message}
