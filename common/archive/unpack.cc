#include <fcntl.h>
#include <sys/stat.h>

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>
#include <charconv>
#include <optional>

#include "common/archive/archive.h"
#include "common/archive/tar_header.h"
#include "common/error/error.h"
#include "common/os/fd.h"
#include "common/text/printable.h"

namespace gradkeel::archive {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLongestPath = 4096;

[[noreturn]] void throw_damaged(std::string_view why) {
  throw InvalidInput(cat("the code's archive is damaged: ", why));
}

class Decompressor {
 public:
  explicit Decompressor(std::string_view compressed) {
    stream_.next_in = reinterpret_cast<const Bytef*>(compressed.data());
    stream_.avail_in = static_cast<uInt>(compressed.size());
    if (inflateInit2(&stream_, kGzipWindowBits) != Z_OK) throw Error("zlib cannot start to decompress");
  }
  Decompressor(const Decompressor&) = delete;
  Decompressor& operator=(const Decompressor&) = delete;
  ~Decompressor() { inflateEnd(&stream_); }

  std::string read(size_t size) {
    std::string bytes = read_at_most(size);
    if (bytes.size() < size) throw_damaged("it ends too soon");
    return bytes;
  }

  // zlib compares the checksum only at the end.
  void read_to_end() {
    while (!has_ended_) read_at_most(kBlockSize);
  }

 private:
  std::string read_at_most(size_t size) {
    std::string bytes(size, '\0');
    stream_.next_out = reinterpret_cast<Bytef*>(bytes.data());
    stream_.avail_out = static_cast<uInt>(size);
    while (stream_.avail_out > 0 && !has_ended_) {
      const int result = inflate(&stream_, Z_NO_FLUSH);
      has_ended_ = result == Z_STREAM_END;
      if (result != Z_OK && !has_ended_)
        throw_damaged(stream_.msg == nullptr ? "it ends too soon" : stream_.msg);
    }
    bytes.resize(size - stream_.avail_out);
    return bytes;
  }

  z_stream stream_{};
  bool has_ended_ = false;
};

std::string up_to_zero(const auto& field) {
  return {field.begin(), std::find(field.begin(), field.end(), '\0')};
}

uint64_t read_octal(const auto& field) {
  uint64_t number = 0;
  if (std::from_chars(field.data(), field.data() + field.size(), number, 8).ec != std::errc())
    throw_damaged("an entry has a field that is not a number");
  return number;
}

struct Entry {
  char type = 0;
  std::string path;
  std::string target;
  uint64_t size = 0;
  bool is_executable = false;
};

// Up to the entry's contents. Nothing at the archive's end.
std::optional<Entry> read_entry(Decompressor& input) {
  Entry entry;
  while (true) {
    const std::string block = input.read(kBlockSize);
    if (block.find_first_not_of('\0') == std::string::npos) return std::nullopt;
    TarHeader header;
    block.copy(reinterpret_cast<char*>(&header), sizeof header);
    if (header.magic != kGnuMagic || read_octal(header.checksum) != header.compute_checksum())
      throw_damaged("it is not in GNU tar's format");
    entry.type = header.type;
    entry.size = read_octal(header.size);
    if (entry.type != TarHeader::kLongPath && entry.type != TarHeader::kLongTarget) {
      if (entry.path.empty()) entry.path = up_to_zero(header.path);
      if (entry.target.empty()) entry.target = up_to_zero(header.target);
      entry.is_executable = (read_octal(header.mode) & S_IXUSR) != 0;
      return entry;
    }
    if (entry.size > kLongestPath) throw_damaged("a path is too long");
    (entry.type == TarHeader::kLongPath ? entry.path : entry.target) =
        up_to_zero(input.read(entry.size + padding_after(entry.size)));
  }
}

// Makes the folders that lead to the entry, and returns its place. None of them may be a link.
fs::path prepare_place(const fs::path& folder, const Entry& entry) {
  const fs::path path = entry.path;
  if (path.empty() || path.is_absolute() || std::ranges::count(path, fs::path("..")) > 0)
    throw_damaged(cat("the path \"", printable(entry.path), "\" leads out of its folder"));
  fs::path place = folder;
  for (const fs::path& part : entry.type == TarHeader::kFolder ? path : path.parent_path()) {
    place /= part;
    if (fs::is_symlink(place)) throw_damaged(cat(printable(entry.path), " lies behind a link"));
    fs::create_directory(place);
  }
  return folder / path;
}

void write_file(Decompressor& input, const Entry& entry, const fs::path& place) {
  const std::string what = "cannot write " + printable(place.string());
  const Fd file = Fd::checked(
      ::open(place.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, entry.is_executable ? 0777 : 0666),
      what);
  for (uint64_t left = entry.size; left > 0;) {
    const std::string piece = input.read(std::min<uint64_t>(left, 65536));
    if (!write_all(file.get(), piece)) throw_errno(what);
    left -= piece.size();
  }
  input.read(padding_after(entry.size));
}

}  // namespace

void unpack(std::string_view compressed, const fs::path& folder) {
  Decompressor input(compressed);
  fs::create_directories(folder);
  uint64_t total = 0;
  while (const std::optional<Entry> entry = read_entry(input)) {
    if (entry->type != TarHeader::kFile && entry->type != TarHeader::kLink &&
        entry->type != TarHeader::kFolder)
      throw_damaged(cat(printable(entry->path), " is neither a file, a symbolic link nor a folder"));
    total += entry->size;
    if (total > kMaxUnpackedBytes)
      throw InvalidInput(cat("the code is larger than ", kMaxUnpackedBytes >> 20, " MiB"));
    const fs::path place = prepare_place(folder, *entry);
    if (entry->type == TarHeader::kFolder) continue;
    fs::remove(place);
    if (entry->type == TarHeader::kLink) {
      fs::create_symlink(entry->target, place);
    } else {
      write_file(input, *entry, place);
    }
  }
  input.read_to_end();
}

}  // namespace gradkeel::archive
