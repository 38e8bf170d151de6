// The block that comes before each entry of a tar archive, for the archive's writer and its reader.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "common/text/text.h"

namespace gradkeel::archive {

inline constexpr size_t kBlockSize = 512;
inline constexpr int kGzipWindowBits = 15 + 16;  // to zlib: the largest window, in gzip's wrapping

// Numbers are octal text. A text that fills its field has no final zero.
struct TarHeader {
  static constexpr char kFile = '0';
  static constexpr char kLink = '2';
  static constexpr char kFolder = '5';
  // The contents of these two are the next entry's path or target, where that does not fit in its header.
  static constexpr char kLongPath = 'L';
  static constexpr char kLongTarget = 'K';

  // The sum of all bytes, with those of the checksum counted as spaces.
  uint64_t compute_checksum() const {
    TarHeader blanked = *this;
    blanked.checksum.fill(' ');
    uint64_t sum = 0;
    for (const char byte : bytes_of(blanked)) sum += static_cast<unsigned char>(byte);
    return sum;
  }

  std::array<char, 100> path{};
  std::array<char, 8> mode{};
  std::array<char, 8> user{};
  std::array<char, 8> group{};
  std::array<char, 12> size{};
  std::array<char, 12> time{};
  std::array<char, 8> checksum{};
  char type = 0;
  std::array<char, 100> target{};
  std::array<char, 8> magic{};
  std::array<char, 247> unused{};
};
static_assert(sizeof(TarHeader) == kBlockSize);

inline constexpr std::array<char, 8> kGnuMagic{"ustar  "};

// Contents are followed by zeros, up to a whole block.
inline size_t padding_after(uint64_t size) { return (kBlockSize - size % kBlockSize) % kBlockSize; }

}  // namespace gradkeel::archive
