#include <nlohmann/json.hpp>

#include "cli/job_checks.h"
#include "common/spelling.h"
#include "operator/api/field.h"

// The fields of Kubernetes 1.34. A later one may have more, so an unknown field is only ever a warning.
namespace gradkeel::cli {
namespace {

constexpr std::string_view kPodFields =
    "activeDeadlineSeconds affinity automountServiceAccountToken containers dnsConfig dnsPolicy "
    "enableServiceLinks ephemeralContainers hostAliases hostIPC hostNetwork hostPID hostUsers hostname "
    "hostnameOverride imagePullSecrets initContainers nodeName nodeSelector os overhead preemptionPolicy "
    "priority priorityClassName readinessGates resourceClaims resources restartPolicy runtimeClassName "
    "schedulerName schedulingGates securityContext serviceAccount serviceAccountName setHostnameAsFQDN "
    "shareProcessNamespace subdomain terminationGracePeriodSeconds tolerations topologySpreadConstraints "
    "volumes";
constexpr std::string_view kContainerFields =
    "args command env envFrom image imagePullPolicy lifecycle livenessProbe name ports readinessProbe "
    "resizePolicy resources restartPolicy restartPolicyRules securityContext startupProbe stdin stdinOnce "
    "terminationMessagePath terminationMessagePolicy tty volumeDevices volumeMounts workingDir";
constexpr std::string_view kMountFields =
    "mountPath mountPropagation name readOnly recursiveReadOnly subPath subPathExpr";

// `nearby` are the fields of a parent or child, which a wrong indentation would bring here.
void look_at(const api::Field& mapping, std::string_view fields, std::string_view nearby = "",
             std::string_view their_place = "") {
  if (!mapping.value.is_object()) return;
  const std::vector<std::string> known = split(fields, ' ');
  for (const auto& entry : mapping.value.items()) {
    const std::string& key = entry.key();
    if (std::ranges::count(known, key) != 0) continue;
    if (std::ranges::count(split(nearby, ' '), key) != 0) {
      mapping[key].refuse("is a field of ", their_place,
                          ", and would be ignored here; check the indentation");
    } else if (const std::string nearest = nearest_name(key, known); !nearest.empty()) {
      mapping[key].refuse("unknown field, which would be ignored; did you mean ", nearest, '?');
    }
  }
}

std::vector<api::Field> entries_of(const api::Field& list) {
  return list.value.is_array() ? list.items() : std::vector<api::Field>();
}

void look_inside(const api::Field& container) {
  for (const api::Field& variable : entries_of(container["env"])) look_at(variable, "name value valueFrom");
  for (const api::Field& mount : entries_of(container["volumeMounts"])) look_at(mount, kMountFields);
}

}  // namespace

std::vector<std::string> likely_slips(const Json& job) {
  std::vector<std::string> slips;
  const api::Field spec = api::Field(job, "", slips)["spec"];
  const api::Field pod = spec["template"]["spec"];
  look_at(spec["template"], "metadata spec", kPodFields, "spec.template.spec");
  look_at(spec["template"]["metadata"], "annotations labels");
  look_at(pod, kPodFields, kContainerFields, "a container");
  for (const char* list : {"containers", "initContainers"}) {
    for (const api::Field& container : entries_of(pod[list])) {
      look_at(container, kContainerFields, kPodFields, "the pod");
      look_at(container["resources"], "claims limits requests");
      look_inside(container);
    }
  }
  look_inside(spec["sidecar"]);
  return slips;
}

}  // namespace gradkeel::cli
