// How a job's data crosses between its pods: `aggregation.compression` and `encryption`.
//
// All the workers of a job must have the same, and the sidecars' handshake refuses one that has not. These
// are plain values and pure functions, for any thread. The enums' numbers are sent between sidecars.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace gradkeel {

enum class Compression : uint8_t { kNone, kBfloat16 };
enum class Encryption : uint8_t { kNone, kTls };

struct LinkSettings {
  bool operator==(const LinkSettings&) const = default;

  Compression compression = Compression::kNone;
  Encryption encryption = Encryption::kNone;
};

// As a job spells it.
std::string_view name_of(Compression compression);
std::string_view name_of(Encryption encryption);

// Completes "the other worker ...", with each setting that differs and both of its values.
std::string describe_difference(const LinkSettings& other, const LinkSettings& own);

}  // namespace gradkeel
