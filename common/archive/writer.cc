#include <unistd.h>

#define ZLIB_CONST
#include <zlib.h>

#include <algorithm>

#include "common/archive/archive.h"
#include "common/archive/tar_header.h"
#include "common/error/error.h"
#include "common/text/printable.h"

namespace gradkeel::archive {
namespace {

template <size_t kWidth>
void write_octal(std::array<char, kWidth>& field, uint64_t number) {
  for (size_t digit = kWidth - 1; digit-- > 0; number /= 8)
    field[digit] = static_cast<char>('0' + number % 8);
}

}  // namespace

struct Writer::Impl {
  void compress(std::string_view bytes, int flush = Z_NO_FLUSH) {
    stream.next_in = reinterpret_cast<const Bytef*>(bytes.data());
    stream.avail_in = static_cast<uInt>(bytes.size());
    do {
      stream.next_out = reinterpret_cast<Bytef*>(output.data());
      stream.avail_out = static_cast<uInt>(output.size());
      if (deflate(&stream, flush) == Z_STREAM_ERROR) throw Error("zlib cannot compress the code");
      compressed.append(output.data(), output.size() - stream.avail_out);
      if (compressed.size() > limit) throw TooLarge(cat("the archive is larger than ", limit, " bytes"));
    } while (stream.avail_out == 0);
  }

  void pad(uint64_t size) { compress(std::string(padding_after(size), '\0')); }

  void add_long_text(char type, std::string_view text) {
    add_header(type, "././@LongLink", 0, text.size() + 1, "");
    compress(cat(text, '\0'));
    pad(text.size() + 1);
  }

  void add_header(char type, std::string_view path, uint64_t mode, uint64_t size, std::string_view target) {
    TarHeader header{.type = type, .magic = kGnuMagic};
    if (target.size() > header.target.size()) add_long_text(TarHeader::kLongTarget, target);
    if (path.size() > header.path.size()) add_long_text(TarHeader::kLongPath, path);
    path.copy(header.path.data(), header.path.size());
    target.copy(header.target.data(), header.target.size());
    write_octal(header.mode, mode);
    write_octal(header.user, 0);
    write_octal(header.group, 0);
    write_octal(header.size, size);
    write_octal(header.time, 0);
    write_octal(header.checksum, header.compute_checksum());
    compress(bytes_of(header));
  }

  z_stream stream{};
  std::array<char, 65536> input{};
  std::array<char, 65536> output{};
  std::string compressed;
  size_t limit = 0;
};

Writer::Writer(size_t max_compressed_bytes) : impl_(std::make_unique<Impl>()) {
  impl_->limit = max_compressed_bytes;
  constexpr int kMemoryLevel = 8;  // zlib's default
  if (deflateInit2(&impl_->stream, Z_DEFAULT_COMPRESSION, Z_DEFLATED, kGzipWindowBits, kMemoryLevel,
                   Z_DEFAULT_STRATEGY) != Z_OK)
    throw Error("zlib cannot start to compress");
}

Writer::~Writer() { deflateEnd(&impl_->stream); }

void Writer::add_file(std::string_view path, int fd, uint64_t size, bool is_executable) {
  impl_->add_header(TarHeader::kFile, path, is_executable ? 0755 : 0644, size, "");
  for (uint64_t left = size; left > 0;) {
    const ssize_t count = ::read(fd, impl_->input.data(), std::min<uint64_t>(left, impl_->input.size()));
    if (count <= 0) {
      const std::string why = count == 0 ? "it became shorter meanwhile" : errno_text();
      throw InvalidInput(cat("cannot read ", printable(path), ": ", why));
    }
    impl_->compress({impl_->input.data(), static_cast<size_t>(count)});
    left -= count;
  }
  impl_->pad(size);
}

void Writer::add_link(std::string_view path, std::string_view target) {
  impl_->add_header(TarHeader::kLink, path, 0777, 0, target);
}

std::string Writer::finish() {
  impl_->compress(std::string(2 * kBlockSize, '\0'), Z_FINISH);
  return std::move(impl_->compressed);
}

}  // namespace gradkeel::archive
