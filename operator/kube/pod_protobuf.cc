// The fields' numbers are those of generated.proto, in k8s.io/api/core/v1 and in k8s.io/apimachinery's
// meta/v1. Kubernetes never changes them. tests/operator/controller/test_large_jobs.py has a real API server
// read each field, so add a new one there too.
#include "operator/kube/pod_protobuf.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <span>

#include "common/text/text.h"

namespace gradkeel::kube {
namespace {

enum class Type : uint8_t { kText, kInteger, kBoolean, kQuantity, kMessage, kInEnvelope };
enum class Form : uint8_t { kOne, kList, kMap };
using enum Type;
using enum Form;

struct Field;
using Message = std::span<const Field>;

struct Field {
  std::string_view name;
  int number = 0;
  Type type = kText;
  Form form = kOne;
  const Field* fields = nullptr;  // of a message
  size_t field_count = 0;
  int outer_number = 0;  // of the message that holds it in protobuf, where JSON has that message inline
};

constexpr Field message(std::string_view name, int number, Message fields, Form form = kOne) {
  return {name, number, kMessage, form, fields.data(), fields.size()};
}

constexpr Field inside(int outer_number, Field field) {
  field.outer_number = outer_number;
  return field;
}

constexpr Field kName[] = {{"name", 1}};
constexpr Field kOwner[] = {{"kind", 1},
                            {"name", 3},
                            {"uid", 4},
                            {"apiVersion", 5},
                            {"controller", 6, kBoolean},
                            {"blockOwnerDeletion", 7, kBoolean}};
constexpr Field kMetadata[] = {{"name", 1},
                               {"namespace", 3},
                               {"labels", 11, kText, kMap},
                               {"annotations", 12, kText, kMap},
                               message("ownerReferences", 13, kOwner, kList)};

constexpr Field kFieldRef[] = {{"apiVersion", 1}, {"fieldPath", 2}};
constexpr Field kKeyRef[] = {inside(1, {"name", 1}), {"key", 2}, {"optional", 3, kBoolean}};
constexpr Field kValueFrom[] = {message("fieldRef", 1, kFieldRef), message("configMapKeyRef", 3, kKeyRef),
                                message("secretKeyRef", 4, kKeyRef)};
constexpr Field kVariable[] = {{"name", 1}, {"value", 2}, message("valueFrom", 3, kValueFrom)};
constexpr Field kSourceRef[] = {inside(1, {"name", 1}), {"optional", 2, kBoolean}};
constexpr Field kEnvFrom[] = {
    {"prefix", 1}, message("configMapRef", 2, kSourceRef), message("secretRef", 3, kSourceRef)};
constexpr Field kPort[] = {
    {"name", 1}, {"hostPort", 2, kInteger}, {"containerPort", 3, kInteger}, {"protocol", 4}};
constexpr Field kClaimUse[] = {{"name", 1}, {"request", 2}};
constexpr Field kResources[] = {
    {"limits", 1, kQuantity, kMap}, {"requests", 2, kQuantity, kMap}, message("claims", 3, kClaimUse, kList)};
constexpr Field kMount[] = {{"name", 1}, {"readOnly", 2, kBoolean}, {"mountPath", 3}, {"subPath", 4}};
constexpr Field kExec[] = {{"command", 1, kText, kList}};
constexpr Field kProbe[] = {inside(1, message("exec", 1, kExec)),
                            {"timeoutSeconds", 3, kInteger},
                            {"periodSeconds", 4, kInteger},
                            {"failureThreshold", 6, kInteger}};
constexpr Field kCapabilities[] = {{"add", 1, kText, kList}, {"drop", 2, kText, kList}};
constexpr Field kSeccomp[] = {{"type", 1}};
constexpr Field kContainerSecurity[] = {message("capabilities", 1, kCapabilities),
                                        {"privileged", 2, kBoolean},
                                        {"runAsUser", 4, kInteger},
                                        {"runAsNonRoot", 5, kBoolean},
                                        {"readOnlyRootFilesystem", 6, kBoolean},
                                        {"allowPrivilegeEscalation", 7, kBoolean},
                                        {"runAsGroup", 8, kInteger},
                                        message("seccompProfile", 11, kSeccomp)};
constexpr Field kContainer[] = {{"name", 1},
                                {"image", 2},
                                {"command", 3, kText, kList},
                                {"args", 4, kText, kList},
                                {"workingDir", 5},
                                message("ports", 6, kPort, kList),
                                message("env", 7, kVariable, kList),
                                message("resources", 8, kResources),
                                message("volumeMounts", 9, kMount, kList),
                                {"terminationMessagePath", 13},
                                {"imagePullPolicy", 14},
                                message("securityContext", 15, kContainerSecurity),
                                message("envFrom", 19, kEnvFrom, kList),
                                {"terminationMessagePolicy", 20},
                                message("startupProbe", 22, kProbe),
                                {"restartPolicy", 24}};

constexpr Field kHostPath[] = {{"path", 1}, {"type", 2}};
constexpr Field kEmptyDir[] = {{"medium", 1}, {"sizeLimit", 2, kQuantity}};
constexpr Field kSecretVolume[] = {{"secretName", 1}, {"defaultMode", 3, kInteger}};
constexpr Field kNfs[] = {{"server", 1}, {"path", 2}, {"readOnly", 3, kBoolean}};
constexpr Field kVolumeClaim[] = {{"claimName", 1}, {"readOnly", 2, kBoolean}};
constexpr Field kDownwardFile[] = {{"path", 1}, message("fieldRef", 2, kFieldRef)};
constexpr Field kDownwardApi[] = {message("items", 1, kDownwardFile, kList)};
constexpr Field kConfigMapVolume[] = {inside(1, {"name", 1}), {"defaultMode", 3, kInteger}};
constexpr Field kVolume[] = {{"name", 1},
                             inside(2, message("hostPath", 1, kHostPath)),
                             inside(2, message("emptyDir", 2, kEmptyDir)),
                             inside(2, message("secret", 6, kSecretVolume)),
                             inside(2, message("nfs", 7, kNfs)),
                             inside(2, message("persistentVolumeClaim", 10, kVolumeClaim)),
                             inside(2, message("downwardAPI", 16, kDownwardApi)),
                             inside(2, message("configMap", 19, kConfigMapVolume))};

constexpr Field kRequirement[] = {{"key", 1}, {"operator", 2}, {"values", 3, kText, kList}};
constexpr Field kTerm[] = {message("matchExpressions", 1, kRequirement, kList),
                           message("matchFields", 2, kRequirement, kList)};
constexpr Field kRequiredNodes[] = {message("nodeSelectorTerms", 1, kTerm, kList)};
constexpr Field kPreferredNodes[] = {{"weight", 1, kInteger}, message("preference", 2, kTerm)};
constexpr Field kNodeAffinity[] = {
    message("requiredDuringSchedulingIgnoredDuringExecution", 1, kRequiredNodes),
    message("preferredDuringSchedulingIgnoredDuringExecution", 2, kPreferredNodes, kList)};
constexpr Field kAffinity[] = {message("nodeAffinity", 1, kNodeAffinity)};
constexpr Field kToleration[] = {
    {"key", 1}, {"operator", 2}, {"value", 3}, {"effect", 4}, {"tolerationSeconds", 5, kInteger}};
constexpr Field kPodSecurity[] = {{"runAsUser", 2, kInteger},
                                  {"runAsNonRoot", 3, kBoolean},
                                  {"fsGroup", 5, kInteger},
                                  {"runAsGroup", 6, kInteger},
                                  message("seccompProfile", 10, kSeccomp)};
constexpr Field kPodClaim[] = {{"name", 1}, {"resourceClaimName", 3}, {"resourceClaimTemplateName", 4}};
constexpr Field kSpec[] = {message("volumes", 1, kVolume, kList),
                           message("containers", 2, kContainer, kList),
                           {"restartPolicy", 3},
                           {"terminationGracePeriodSeconds", 4, kInteger},
                           {"dnsPolicy", 6},
                           {"nodeSelector", 7, kText, kMap},
                           {"serviceAccountName", 8},
                           {"nodeName", 10},
                           {"hostNetwork", 11, kBoolean},
                           {"hostIPC", 13, kBoolean},
                           message("securityContext", 14, kPodSecurity),
                           message("imagePullSecrets", 15, kName, kList),
                           {"hostname", 16},
                           {"subdomain", 17},
                           message("affinity", 18, kAffinity),
                           {"schedulerName", 19},
                           message("initContainers", 20, kContainer, kList),
                           {"automountServiceAccountToken", 21, kBoolean},
                           message("tolerations", 22, kToleration, kList),
                           {"priorityClassName", 24},
                           {"runtimeClassName", 29},
                           message("schedulingGates", 38, kName, kList),
                           message("resourceClaims", 39, kPodClaim, kList)};

constexpr Field kPod[] = {{"apiVersion", 0, kInEnvelope},
                          {"kind", 0, kInEnvelope},
                          message("metadata", 1, kMetadata),
                          message("spec", 2, kSpec)};

constexpr std::string_view kMagic{"k8s\0", 4};

void put_varint(uint64_t value, std::string& out) {
  for (; value >= 0x80; value >>= 7) out += static_cast<char>(value | 0x80);
  out += static_cast<char>(value);
}

void put_integer(int number, int64_t value, std::string& out) {
  put_varint(number << 3, out);
  put_varint(static_cast<uint64_t>(value), out);
}

// Makes all from `start` on the content of one field, by putting the field's number and length before it.
void enclose(int number, size_t start, std::string& out) {
  std::string head;
  put_varint(number << 3 | 2, head);
  put_varint(out.size() - start, head);
  out.insert(start, head);
}

void put_text(int number, std::string_view text, std::string& out) {
  const size_t start = out.size();
  out += text;
  enclose(number, start, out);
}

bool put_fields(Message fields, const Json& object, std::string& out);

bool put_value(const Field& field, int number, const Json& value, std::string& out) {
  const size_t start = out.size();
  if (field.type == kText && value.is_string()) {
    put_text(number, value.get_ref<const std::string&>(), out);
  } else if (field.type == kInteger && value.is_number_integer()) {
    put_integer(number, value.get<int64_t>(), out);
  } else if (field.type == kBoolean && value.is_boolean()) {
    put_integer(number, value.get<bool>() ? 1 : 0, out);
  } else if (field.type == kQuantity && (value.is_string() || value.is_number())) {
    const std::string text = value.is_string() ? value.get<std::string>() : to_text(value);
    put_text(1, trim(text), out);
    enclose(number, start, out);
  } else if (field.type == kMessage && put_fields({field.fields, field.field_count}, value, out)) {
    enclose(number, start, out);
  } else {
    return field.type == kInEnvelope;
  }
  return true;
}

bool put_field(const Field& field, const Json& value, std::string& out) {
  if (field.form == kOne) return put_value(field, field.number, value, out);
  if (field.form == kList ? !value.is_array() : !value.is_object()) return false;
  for (auto each = value.begin(); each != value.end(); ++each) {
    const size_t start = out.size();
    // A map is a list of messages, each with a key in its field 1 and a value in its field 2.
    if (field.form == kMap) put_text(1, each.key(), out);
    if (!put_value(field, field.form == kMap ? 2 : field.number, *each, out)) return false;
    if (field.form == kMap) enclose(field.number, start, out);
  }
  return true;
}

bool put_fields(Message fields, const Json& object, std::string& out) {
  if (!object.is_object()) return false;
  for (auto each = object.begin(); each != object.end(); ++each) {
    if (each->is_null()) continue;
    const auto field = std::ranges::find(fields, std::string_view(each.key()), &Field::name);
    const size_t start = out.size();
    if (field == fields.end() || !put_field(*field, *each, out)) return false;
    // A reader merges the parts of a message that comes several times.
    if (field->outer_number != 0) enclose(field->outer_number, start, out);
  }
  return true;
}

}  // namespace

std::optional<std::string> pod_as_protobuf(const Json& pod) {
  // The envelope holds the kind in its field 1, and the pod in its field 2.
  std::string out(kMagic);
  std::string kind;
  put_text(1, "v1", kind);
  put_text(2, "Pod", kind);
  put_text(1, kind, out);
  const size_t start = out.size();
  if (!put_fields(kPod, pod, out)) return std::nullopt;
  enclose(2, start, out);
  return out;
}

}  // namespace gradkeel::kube
