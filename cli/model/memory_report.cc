#include "cli/model/memory_report.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "common/text/printable.h"
#include "common/text/table.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::model {
namespace {

constexpr size_t kMaxSeparateRows = 8;
constexpr double kBarCells = 32;

struct Tally {
  uint64_t tensors = 0;
  uint64_t elements = 0;
  uint64_t bytes = 0;
};

Tally tally(const std::vector<Tensor>& tensors, std::initializer_list<Role> roles) {
  Tally sum;
  for (const Tensor& tensor : tensors) {
    if (std::ranges::find(roles, tensor.role) == roles.end()) continue;
    sum = {sum.tensors + 1, sum.elements + tensor.count, sum.bytes + tensor.bytes()};
  }
  return sum;
}

std::string with_commas(uint64_t number) {
  std::string digits = cat(number);
  for (size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string first_of(const std::vector<Tensor>& tensors) {
  return cat(printable(std::ranges::min_element(tensors, {}, &Tensor::name)->name),
             tensors.size() > 1 ? cat(" and ", tensors.size() - 1, " more") : "");
}

std::string describe_model(const LoadedModel& model) {
  const Tally frozen = tally(model.tensors, {Role::kFrozen});
  const Tally buffers = tally(model.tensors, {Role::kBuffer, Role::kStale});
  std::string text =
      cat(printable(model.file), ": ", with_commas(tally(model.tensors, {Role::kTrained}).elements),
          " parameters to train",
          frozen.tensors > 0 ? cat(", and ", with_commas(frozen.elements), " frozen") : "", '\n');
  if (buffers.tensors > 0) {
    text += cat("With no gradient or optimizer state: ", counted(buffers.tensors, "buffer"), " (",
                describe_bytes(buffers.bytes), ")\n");
  }
  if (!model.tied.empty()) {
    text += cat("Tied to another tensor, and so not counted again: ", first_of(model.tied), '\n');
  }
  if (!model.stale.empty()) {
    text += cat("Saved but never loaded, and so not counted: ", first_of(model.stale), " (",
                describe_bytes(tally(model.stale, {Role::kStale}).bytes), ")\n");
  }
  return text;
}

std::string describe_strategy(const MemoryReport& report) {
  if (report.devices().size() == 1) return "one device";
  if (report.training.strategy == Strategy::kFsdp) return "FSDP";
  return report.training.strategy == Strategy::kDdp ? "DDP and a plain optimizer"
                                                    : "DDP and BalancedOptimizer";
}

std::string describe_training(const MemoryReport& report) {
  std::set<int> widths;
  for (const Tensor& tensor : report.model.tensors) {
    if (tensor.role == Role::kTrained) widths.insert(8 * tensor.type.bytes);
  }
  const std::string bits = widths.size() == 1 ? cat(*widths.begin(), "-bit ") : "";
  return cat(report.training.optimizer.name, " with ", describe_strategy(report), ", in precision ",
             report.precision.name, bits.empty() ? "" : cat(": ", bits, "weights, gradients and state"),
             '\n');
}

// The whole bar is `scale` bytes. What is over the capacity is drawn as '!'.
std::string memory_bar(const DeviceMemory& device, uint64_t scale) {
  const auto cells = [&](uint64_t bytes) {
    return static_cast<size_t>(
        std::lround(kBarCells * static_cast<double>(bytes) / static_cast<double>(scale)));
  };
  std::string text;
  uint64_t drawn = 0;
  for (const auto& [bytes, letter] :
       {std::pair(device.reserved, '='), std::pair(device.weights, 'w'), std::pair(device.gradients, 'g'),
        std::pair(device.buckets, 'b'), std::pair(device.optimizer_state, 'o')}) {
    drawn += bytes;
    text.resize(cells(drawn), letter);
  }
  if (device.capacity == 0) return text;
  text.resize(cells(device.capacity), '.');
  if (device.excess() > 0) text.resize(std::max(cells(drawn), text.size() + 1), '!');
  return text;
}

// Of many devices, neighbours that would look the same share a row.
std::string memory_table(const std::vector<DeviceMemory>& devices) {
  uint64_t scale = 1;
  for (const DeviceMemory& device : devices) scale = std::max({scale, device.capacity, device.total()});
  const bool reserves =
      std::ranges::any_of(devices, [](const DeviceMemory& each) { return each.reserved > 0; });
  const auto shown = [&](Row row) {
    if (devices[0].capacity == 0) row.erase(row.begin() + 7);
    if (!reserves) row.erase(row.begin() + 5);
    if (devices[0].buckets == 0) row.erase(row.begin() + 3);
    return row;
  };
  std::vector<Row> rows{shown(
      {"RANK", "WEIGHTS", "GRADIENTS", "BUCKETS", "OPTIMIZER", "RESERVED", "TOTAL", "CAPACITY", "USE"})};
  int first = 0;
  for (const DeviceMemory& device : devices) {
    Row row = shown({cat(device.rank), describe_bytes(device.weights), describe_bytes(device.gradients),
                     describe_bytes(device.buckets), describe_bytes(device.optimizer_state),
                     describe_bytes(device.reserved), describe_bytes(device.total()),
                     describe_bytes(device.capacity), memory_bar(device, scale)});
    if (devices.size() > kMaxSeparateRows &&
        std::equal(row.begin() + 1, row.end(), rows.back().begin() + 1)) {
      rows.back()[0] = cat(first, '-', device.rank);
    } else {
      first = device.rank;
      rows.push_back(std::move(row));
    }
  }
  return align(rows);
}

std::string room_on(const DeviceMemory& device) {
  if (device.capacity == 0) return cat("rank ", device.rank, " holds ", describe_bytes(device.total()));
  if (device.excess() > 0)
    return cat("rank ", device.rank, " is ", describe_bytes(device.excess()), " over its capacity");
  return cat("rank ", device.rank, " has ", describe_bytes(-device.excess()), " left");
}

std::string describe_alternatives(const MemoryReport& report) {
  if (report.devices().size() == 1) return "";
  std::string text;
  for (const auto& [strategy, devices] : report.by_strategy) {
    if (strategy != report.training.strategy)
      text += cat("With --strategy ", name_of(strategy), ", ", room_on(tightest(devices)), ".\n");
  }
  if (report.devices()[0].buckets > 0)
    text +=
        "BUCKETS is DDP's copy of the gradients, which gradient_as_bucket_view=True avoids "
        "(--bucket-view).\n";
  return text;
}

// Besides activations.
std::vector<std::string> also_left_out(const MemoryReport& report) {
  std::vector<std::string> parts;
  if (report.precision.autocasts) parts.emplace_back("autocast's 16-bit copies of the weights");
  if (report.training.strategy == Strategy::kFsdp) parts.emplace_back("the layers that FSDP has gathered");
  parts.emplace_back("the optimizer's temporary tensors");
  parts.emplace_back("CUDA's and NCCL's own memory");
  return parts;
}

std::string verdict(const std::vector<DeviceMemory>& devices) {
  const std::optional<bool> answer = fits(devices);
  const std::string room = room_on(tightest(devices));
  if (!answer) return cat("At most, ", room, ". To see whether that fits, add --capacity, such as 24Gi.\n");
  return *answer ? cat("It fits, before activations: ", room, ".\n") : cat("It does not fit: ", room, ".\n");
}

}  // namespace

std::string as_text(const MemoryReport& report) {
  return cat(describe_model(report.model), describe_training(report), '\n', memory_table(report.devices()),
             '\n', describe_alternatives(report),
             "Activations are left out: they grow with the batch, and may need more than all of this.\n",
             "Also left out: ", join(also_left_out(report), ", "), ".\n", verdict(report.devices()));
}

std::string as_json(const MemoryReport& report) {
  std::vector<std::string> devices;
  devices.reserve(report.devices().size());
  for (const DeviceMemory& device : report.devices()) {
    devices.push_back(cat(R"({"rank": )", device.rank, R"(, "weights": )", device.weights,
                          R"(, "gradients": )", device.gradients, R"(, "buckets": )", device.buckets,
                          R"(, "optimizerState": )", device.optimizer_state, R"(, "reserved": )",
                          device.reserved, R"(, "total": )", device.total(), R"(, "capacity": )",
                          device.capacity == 0 ? "null" : cat(device.capacity), '}'));
  }
  const std::optional<bool> answer = fits(report.devices());
  return cat(R"({"optimizer": ")", report.training.optimizer.name, R"(", "precision": ")",
             report.precision.name, R"(", "strategy": ")", name_of(report.training.strategy),
             R"(", "trainedParameters": )", tally(report.model.tensors, {Role::kTrained}).elements,
             R"(, "fits": )", answer ? (*answer ? "true" : "false") : "null", ",\n",
             R"(  "leftOut": ["activations", ")", join(also_left_out(report), R"(", ")"),
             "\"],\n  \"devices\": [\n  ", join(devices, ",\n  "), "]}");
}

}  // namespace gradkeel::model
