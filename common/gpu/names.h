#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/gpu/device.h"

// How people name GPUs: by nvidia-smi's index, or by UUID. Errors are InvalidInput, and start with `field`.
namespace gradkeel::gpu {

// "3,0-1,GPU-…" becomes {"3", "0", "1", "GPU-…"}.
std::vector<std::string> parse_names(std::string_view text, std::string_view field);

// Empty for a UUID.
std::optional<int> index_in(std::string_view name);

bool is_same_uuid(const std::string& one, const std::string& other);

// The usable GPU of that name. `owner`, such as "this machine", is who has the `devices`.
const Device& find_device(const std::vector<Device>& devices, const std::string& name, std::string_view field,
                          std::string_view owner);

// "0 (GPU-…), 1 (GPU-…)", or "none".
std::string list_uuids(const std::vector<Device>& devices);

}  // namespace gradkeel::gpu
