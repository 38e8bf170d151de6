#include <nlohmann/json.hpp>

#include "common/text/spelling.h"
#include "operator/api/field.h"
#include "operator/api/warnings.h"

// The fields of Kubernetes 1.34. A later one may have more, so here an unknown field is only a warning. The
// cluster's API server has the last word, when the operator creates the pods.
namespace gradkeel::api {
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
constexpr std::string_view kVolumeFields =
    "awsElasticBlockStore azureDisk azureFile cephfs cinder configMap csi downwardAPI emptyDir ephemeral fc "
    "flexVolume flocker gcePersistentDisk gitRepo glusterfs hostPath image iscsi name nfs "
    "persistentVolumeClaim photonPersistentDisk portworxVolume projected quobyte rbd scaleIO secret "
    "storageos vsphereVolume";
constexpr std::string_view kSecurityFields =
    "allowPrivilegeEscalation appArmorProfile capabilities fsGroup fsGroupChangePolicy privileged procMount "
    "readOnlyRootFilesystem runAsGroup runAsNonRoot runAsUser seLinuxChangePolicy seLinuxOptions "
    "seccompProfile supplementalGroups supplementalGroupsPolicy sysctls windowsOptions";

// Reports the keys that are not among `fields`. `nearby` are the fields of a parent or child, which a
// wrong indentation would bring here.
void check_keys(const Field& mapping, std::string_view fields, std::string_view nearby = "",
                std::string_view their_place = "") {
  if (!mapping.value.is_object()) return;
  const std::vector<std::string> known = split(fields, ' ');
  for (const auto& entry : mapping.value.items()) {
    const std::string& key = entry.key();
    if (std::ranges::count(known, key) != 0) continue;
    if (std::ranges::count(split(nearby, ' '), key) != 0) {
      mapping[key].report("is a field of ", their_place, ", and cannot be here; check the indentation");
    } else {
      mapping[key].report("unknown field in Kubernetes 1.34; ",
                          suggestion(key, known, "remove it, unless your cluster is newer and has it"));
    }
  }
}

std::vector<Field> entries_of(const Field& list) {
  return list.value.is_array() ? list.items() : std::vector<Field>();
}

void check_container_keys(const Field& container) {
  for (const Field& variable : entries_of(container["env"])) {
    check_keys(variable, "name value valueFrom");
    check_keys(variable["valueFrom"], "configMapKeyRef fieldRef fileKeyRef resourceFieldRef secretKeyRef");
    for (const char* kind : {"configMapKeyRef", "secretKeyRef"})
      check_keys(variable["valueFrom"][kind], "key name optional");
    check_keys(variable["valueFrom"]["fieldRef"], "apiVersion fieldPath");
  }
  for (const Field& source : entries_of(container["envFrom"])) {
    check_keys(source, "configMapRef prefix secretRef");
    for (const char* kind : {"configMapRef", "secretRef"}) check_keys(source[kind], "name optional");
  }
  for (const Field& port : entries_of(container["ports"]))
    check_keys(port, "containerPort hostIP hostPort name protocol");
  for (const char* probe : {"livenessProbe", "readinessProbe", "startupProbe"}) {
    check_keys(container[probe],
               "exec failureThreshold grpc httpGet initialDelaySeconds periodSeconds successThreshold "
               "tcpSocket terminationGracePeriodSeconds timeoutSeconds");
  }
  check_keys(container["lifecycle"], "postStart preStop stopSignal");
  check_keys(container["securityContext"], kSecurityFields);
  check_keys(container["securityContext"]["capabilities"], "add drop");
  for (const Field& mount : entries_of(container["volumeMounts"])) check_keys(mount, kMountFields);
}

void check_volume_keys(const Field& volume) {
  check_keys(volume, kVolumeFields, "claimName path medium sizeLimit secretName", "the volume's source");
  check_keys(volume["persistentVolumeClaim"], "claimName readOnly");
  check_keys(volume["emptyDir"], "medium sizeLimit");
  check_keys(volume["hostPath"], "path type");
  check_keys(volume["configMap"], "defaultMode items name optional");
  check_keys(volume["secret"], "defaultMode items optional secretName");
  check_keys(volume["nfs"], "path readOnly server");
}

}  // namespace

std::vector<std::string> misspelt_pod_fields(const Json& job) {
  std::vector<std::string> warnings;
  const Field spec = Field(job, "", warnings)["spec"];
  const Field pod = spec["template"]["spec"];
  check_keys(spec["template"], "metadata spec", kPodFields, "spec.template.spec");
  check_keys(
      spec["template"]["metadata"],
      "annotations creationTimestamp deletionGracePeriodSeconds deletionTimestamp finalizers generateName "
      "generation labels managedFields name namespace ownerReferences resourceVersion selfLink uid");
  check_keys(pod, kPodFields, kContainerFields, "a container");
  check_keys(pod["securityContext"], kSecurityFields);
  check_keys(pod["affinity"], "nodeAffinity podAffinity podAntiAffinity");
  for (const Field& volume : entries_of(pod["volumes"])) check_volume_keys(volume);
  for (const Field& toleration : entries_of(pod["tolerations"]))
    check_keys(toleration, "effect key operator tolerationSeconds value");
  for (const char* list : {"containers", "initContainers"}) {
    for (const Field& container : entries_of(pod[list])) {
      check_keys(container, kContainerFields, kPodFields, "the pod");
      check_keys(container["resources"], "claims limits requests");
      check_container_keys(container);
    }
  }
  check_container_keys(spec["sidecar"]);
  return warnings;
}

}  // namespace gradkeel::api
