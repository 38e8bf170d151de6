#include "common/job/link_settings.h"

#include <vector>

#include "common/text/text.h"

namespace gradkeel {

std::string_view name_of(Compression compression) {
  return compression == Compression::kBfloat16 ? "bfloat16" : "none";
}

std::string_view name_of(Encryption encryption) { return encryption == Encryption::kTls ? "tls" : "none"; }

std::string describe_difference(const LinkSettings& other, const LinkSettings& own) {
  std::vector<std::string> differences;
  const auto compare = [&](const char* setting, auto theirs, auto ours) {
    if (theirs == ours) return;
    differences.push_back(
        cat("has ", setting, ": ", name_of(theirs), " where this worker has ", name_of(ours)));
  };
  compare("compression", other.compression, own.compression);
  compare("encryption", other.encryption, own.encryption);
  return join(differences, ", and ");
}

}  // namespace gradkeel
