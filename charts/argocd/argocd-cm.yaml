# Teaches Argo CD the health of a TrainingJob. docs/health.md describes it.
#
#   kubectl -n argocd patch configmap argocd-cm --type=merge --patch-file charts/argocd/argocd-cm.yaml
data:
  resource.customizations.health.gradkeel.io_TrainingJob: |
    -- Argo CD runs this without Lua's string library.
    local status = obj.status or {}
    -- An operator of an earlier release writes no observedGeneration.
    local is_stale = status.observedGeneration ~= nil and status.observedGeneration ~= obj.metadata.generation
    if status.phase == nil or is_stale then
      return {status = "Progressing", message = "waiting for the gradkeel operator to see the job's spec"}
    end
    local by_phase = {Succeeded = "Healthy", Failed = "Degraded", Suspended = "Suspended"}
    return {status = by_phase[status.phase] or "Progressing", message = status.message or status.phase}
