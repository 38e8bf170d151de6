#include "operator/api/code.h"

#include <nlohmann/json.hpp>

namespace gradkeel::api {

void check_code(const Field& spec) {
  const Field code = spec["code"];
  if (!code.is_mapping()) return;
  code.allow_only({"secrets"});
  const Field secrets = code["secrets"];
  if (secrets.value.empty() || secrets.value.size() > kMaxCodeSecrets)
    secrets.report("must name from 1 to ", kMaxCodeSecrets, " Secrets; gradkeel submit fills it in");
  for (const Field& secret : secrets.items()) {
    if (secret.text().empty()) secret.report("must be a Secret's name");
  }
  const Field volumes = spec["template"]["spec"]["volumes"];
  if (!volumes.value.is_array()) return;
  for (const Field& volume : volumes.items()) {
    if (const std::string name = text_at(volume.value, {"name"});
        one_of(name, {kCodeVolume, kCodeArchiveVolume}))
      volume["name"].report("gradkeel adds its own ", name, "; choose another name");
  }
}

}  // namespace gradkeel::api
