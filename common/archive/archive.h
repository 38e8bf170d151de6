// The archive in which a job's code travels: a .tar.gz of files and links, in GNU tar's format.
//
// `gradkeel submit` writes it, and the pod's install container unpacks it, since the user's image may have no
// tar. One thread at a time may use a Writer. Neither side holds more than the compressed bytes in memory.
#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>

#include "common/error/error.h"

namespace gradkeel::archive {

inline constexpr uint64_t kMaxUnpackedBytes = uint64_t{128} << 20;  // of the files' contents

// What a Writer throws as soon as the archive has outgrown its limit.
class TooLarge : public InvalidInput {
 public:
  using InvalidInput::InvalidInput;
};

// Equal calls give equal bytes: no time and no owner is stored. Paths are relative, and have no "..".
class Writer {
 public:
  explicit Writer(size_t max_compressed_bytes);
  ~Writer();

  // Copies the next `size` bytes of `fd`. Throws InvalidInput if it cannot.
  void add_file(std::string_view path, int fd, uint64_t size, bool is_executable);
  void add_link(std::string_view path, std::string_view target);

  std::string finish();

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

// Makes the files and links in `folder`, with all permissions that the umask allows, and replaces any that
// are there. It writes nothing outside the folder. Throws InvalidInput if the archive is damaged or too
// large.
void unpack(std::string_view compressed, const std::filesystem::path& folder);

}  // namespace gradkeel::archive
