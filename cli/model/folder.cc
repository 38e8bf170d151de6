#include "cli/model/folder.h"

#include <fnmatch.h>

#include <algorithm>
#include <vector>

#include "cli/model/files.h"
#include "common/error/error.h"
#include "common/text/text.h"

namespace gradkeel::model {
namespace {

namespace fs = std::filesystem;

using FileNames = std::vector<std::string>;

constexpr const char* kShardPattern = "*-[0-9]*-of-[0-9]*.safetensors";

// Sorted, and without hidden files, such as the ._model.safetensors that macOS adds to an archive.
FileNames names_in(const fs::path& folder) {
  FileNames names;
  std::error_code failure;
  for (fs::directory_iterator entry(folder, failure); !failure && entry != fs::directory_iterator();
       entry.increment(failure)) {
    if (std::string name = entry->path().filename(); !name.starts_with('.')) names.push_back(std::move(name));
  }
  if (failure) throw InvalidInput(cat("cannot read ", folder.string(), ": ", failure.message()));
  std::ranges::sort(names);
  return names;
}

FileNames matching(FileNames names, std::initializer_list<const char*> patterns) {
  std::erase_if(names, [&](const std::string& name) {
    return std::ranges::none_of(
        patterns, [&](const char* pattern) { return ::fnmatch(pattern, name.c_str(), FNM_CASEFOLD) == 0; });
  });
  return names;
}

std::string first_few(FileNames names) {
  constexpr size_t kShown = 5;
  const size_t more = names.size() - std::min(names.size(), kShown);
  names.resize(names.size() - more);
  return cat(join(names, ", "), more > 0 ? cat(" and ", more, " more") : "");
}

bool is_present(const fs::path& path) {
  std::error_code unknown;
  return fs::exists(fs::symlink_status(path, unknown));
}

// The revision that from_pretrained() would take, or else the only one.
fs::path snapshot_in(const fs::path& cached) {
  const fs::path snapshots = cached / "snapshots";
  const FileNames revisions = names_in(snapshots);
  if (const fs::path branch = cached / "refs/main"; is_present(branch)) {
    const std::string revision(trim(read_text(branch, branch)));
    if (std::ranges::binary_search(revisions, revision)) return snapshots / revision;
  }
  if (revisions.size() == 1) return snapshots / revisions[0];
  if (revisions.empty()) throw InvalidInput(cat(snapshots.string(), ": is empty; download the model again"));
  throw InvalidInput(
      cat(snapshots.string(),
          ": has several revisions, and refs/main names none of them; give one: ", first_few(revisions)));
}

// For a folder that has no .safetensors file.
std::string what_is_there(const fs::path& folder, const FileNames& names) {
  const FileNames others =
      matching(names, {"*.gguf", "*.onnx", "*.h5", "*.msgpack", "*.ckpt", "*.pt", "*.pth", "*model*.bin"});
  if (!others.empty()) {
    return cat("has no .safetensors file, and ", first_few(others),
               " cannot be read; save the model with save_pretrained(), or list its tensors");
  }
  FileNames inner = names;
  std::erase_if(inner, [&](const std::string& name) {
    return !is_present(folder / name / "config.json") && !is_present(folder / name / "adapter_config.json") &&
           !is_present(folder / name / "snapshots");
  });
  if (!inner.empty()) return "has no weights of its own; give one of its folders: " + first_few(inner);
  return is_present(folder / "config.json")
             ? "has config.json but no weights; download the model's .safetensors files too"
             : "is not a model's folder: it has neither config.json nor a .safetensors file";
}

}  // namespace

bool is_shard(const fs::path& file) { return !matching({file.filename().string()}, {kShardPattern}).empty(); }

fs::path find_weights(const fs::path& folder) {
  const FileNames names = names_in(folder);
  const auto refusal = [&](const auto&... cause) {
    return InvalidInput(cat(folder.string(), ": ", cause...));
  };
  // In the order in which Transformers looks.
  for (const std::string name :
       {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"}) {
    if (std::ranges::binary_search(names, name)) return folder / name;
  }
  if (is_present(folder / "snapshots") && !is_present(folder / "config.json"))
    return find_weights(snapshot_in(folder));
  if (is_present(folder / "adapter_model.bin")) return folder / "adapter_model.bin";

  // Beside pickled weights, a .safetensors file of another name is only some extra part.
  if (const FileNames pickled = matching(names, {"pytorch_model*.bin"});
      !pickled.empty() && matching(names, {"model[.-]*safetensors"}).empty()) {
    throw refusal(
        "has its weights only as a pickle (", first_few(pickled),
        "), which is not read; load the model and call save_pretrained(), which writes .safetensors");
  }
  FileNames candidates = matching(names, {"*.safetensors", "*.safetensors.index*.json"});
  const FileNames shards = matching(candidates, {kShardPattern});
  if (!shards.empty() && matching(candidates, {"*.json"}).empty())
    throw refusal("has shards, such as ", shards[0],
                  ", but not their model.safetensors.index.json; download it too");
  std::erase_if(candidates, [](const std::string& name) { return is_shard(name); });
  // A pipeline of Diffusers keeps each of its models in a folder.
  if (candidates.empty() || is_present(folder / "model_index.json"))
    throw refusal(what_is_there(folder, names));
  if (candidates.size() > 1)
    throw refusal(
        "has no model.safetensors, and several files that may be the model; give one, with --precision: ",
        first_few(candidates));
  return folder / candidates[0];
}

}  // namespace gradkeel::model
