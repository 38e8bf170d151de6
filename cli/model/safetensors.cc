#include "cli/model/safetensors.h"

#include <endian.h>

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>

#include "cli/model/files.h"
#include "cli/model/tensor_names.h"
#include "common/error/error.h"
#include "common/text/text.h"
#include "common/yaml/entries.h"

namespace gradkeel::model {
namespace {

constexpr uint64_t kLengthBytes = 8;
constexpr uint64_t kMaxHeaderBytes = 100'000'000;  // the format's own limit

std::string read_bytes(std::ifstream& file, uint64_t count) {
  std::string bytes(count, '\0');
  if (!file.read(bytes.data(), static_cast<std::streamsize>(count)))
    throw InvalidInput(cat("cannot be read: ", errno_text()));
  return bytes;
}

void require_length(uint64_t size, uint64_t needed, std::string_view what) {
  if (size < needed)
    throw InvalidInput(
        cat("is truncated: it has ", size, " bytes, and needs ", needed, " for ", what, "; fetch it again"));
}

// Where the tensor's data ends, counted from the header's end.
uint64_t end_of(const Tensor& tensor, const Json& offsets) {
  const uint64_t bytes = tensor.bytes();
  if (offsets.is_array() && offsets.size() == 2) {
    const int64_t begin = integer_at(offsets[0], {}, -1);
    const int64_t end = integer_at(offsets[1], {}, -1);
    if (begin >= 0 && end >= begin && std::cmp_equal(end - begin, bytes)) return end;
  }
  throw InvalidInput(cat("the data_offsets of ", tensor.name, " must span the ", bytes,
                         " bytes of its shape and dtype, not be ", excerpt(offsets)));
}

struct HeaderVisitor : EntryVisitor {
  Action choose(const Path& path, ValueKind kind) override {
    if (!path.empty()) return path[0] == "__metadata__" ? Action::kSkip : Action::kVisit;
    is_one_object = ++documents == 1 && kind == ValueKind::kMapping;
    return is_one_object ? Action::kEnter : Action::kSkip;
  }

  void visit(const Path& path, const Json& entry) override {
    tensors.push_back(read_tensor(path[0], entry));
    const uint64_t end = end_of(tensors.back(), at(entry, {"data_offsets"}));
    data_end = std::max(data_end, end);
    if (tie_order(path[0])) to_sample.emplace_back(tensors.size() - 1, end - tensors.back().bytes());
  }

  size_t documents = 0;
  bool is_one_object = false;
  std::vector<Tensor> tensors;
  uint64_t data_end = 0;
  std::vector<std::pair<size_t, uint64_t>> to_sample;  // a tensor's index, and where its data begins
};

// Of pieces that are spread evenly over the data, from its first byte to its last. Never 0.
uint64_t digest_of_sample(std::ifstream& file, uint64_t begin, uint64_t bytes) {
  constexpr uint64_t kPieces = 8;
  const uint64_t piece = std::min<uint64_t>(bytes, 512);
  std::string sample;
  for (uint64_t i = 0; i < (piece == bytes ? 1 : kPieces); ++i) {
    file.seekg(static_cast<std::streamoff>(begin + (bytes - piece) * i / (kPieces - 1)));
    sample += read_bytes(file, piece);
  }
  return stable_hash(sample) | 1;
}

// Sorts the entries by name.
void refuse_repeated_names(auto& entries, auto name) {
  std::ranges::sort(entries, {}, name);
  if (const auto repeated = std::ranges::adjacent_find(entries, {}, name); repeated != entries.end())
    throw InvalidInput(cat("the name \"", std::invoke(name, *repeated), "\" appears twice"));
}

}  // namespace

std::vector<Tensor> read_safetensors(const std::filesystem::path& path) {
  std::error_code failure;
  const uint64_t size = std::filesystem::file_size(path, failure);
  if (failure) throw InvalidInput("cannot be read: " + why_unreadable(path, failure));
  std::ifstream file(path, std::ios::binary);
  require_length(size, kLengthBytes, "its header's length");
  const std::string prefix = read_bytes(file, kLengthBytes);
  if (prefix == "version ") throw InvalidInput("is a Git LFS pointer; run git lfs pull");
  uint64_t length = 0;
  std::memcpy(&length, prefix.data(), kLengthBytes);
  length = le64toh(length);
  if (length > kMaxHeaderBytes)
    throw InvalidInput(cat("is not a .safetensors file: its header would have ", length, " bytes"));
  require_length(size, kLengthBytes + length, "its header");
  HeaderVisitor header;
  std::string text = read_bytes(file, length);
  text.resize(std::min(text.find('\0'), text.size()));  // some writers pad the header with zero bytes
  if (!read_json_entries(text, "its header", header) || !header.is_one_object)
    throw InvalidInput("is not a .safetensors file: its header is not a JSON object");
  require_length(size, kLengthBytes + length + header.data_end, "its tensors");
  for (const auto& [index, begin] : header.to_sample) {
    Tensor& tensor = header.tensors[index];
    tensor.digest = digest_of_sample(file, kLengthBytes + length + begin, tensor.bytes());
  }
  refuse_repeated_names(header.tensors, &Tensor::name);
  return std::move(header.tensors);
}

std::vector<Tensor> read_shards(std::deque<IndexEntry> index, const std::filesystem::path& folder) {
  refuse_repeated_names(index, &IndexEntry::tensor);
  std::ranges::sort(index);
  std::vector<Tensor> tensors;
  while (!index.empty()) {
    const std::string file = index.front().file;
    const auto listed = std::ranges::equal_range(index, file, {}, &IndexEntry::file);
    try {
      std::vector<Tensor> found = read_safetensors(folder / file);
      for (const Tensor& tensor : found) {
        if (!std::ranges::binary_search(listed, tensor.name, {}, &IndexEntry::tensor))
          throw InvalidInput(cat("holds ", tensor.name, ", which the index does not put there"));
      }
      const auto missing = std::ranges::mismatch(listed, found, {}, &IndexEntry::tensor, &Tensor::name).in1;
      if (missing != listed.end())
        throw InvalidInput(cat("lacks ", missing->tensor, ", which the index puts there"));
      index.erase(listed.begin(), listed.end());
      tensors.insert(tensors.end(), std::move_iterator(found.begin()), std::move_iterator(found.end()));
    } catch (const InvalidInput& error) {
      throw InvalidInput(cat(file, ": ", error.what()));
    }
  }
  return tensors;
}

}  // namespace gradkeel::model
