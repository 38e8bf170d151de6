// `gradkeel plan`: whether training a model fits the devices, or which rank would own each of its tensors.
#include <algorithm>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "cli/commands/commands.h"
#include "cli/commands/output.h"
#include "cli/commands/placement_flags.h"
#include "cli/model/memory_report.h"
#include "cli/model/model.h"
#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/job/rank_map.h"
#include "common/placement/report.h"
#include "common/text/text.h"
#include "common/text/units.h"

namespace gradkeel::cli {
namespace {

using placement::Tensor;

constexpr const char* kExamples = R"help(Examples:
  gradkeel plan ./gpt2 --devices 4 --optimizer adamw --precision bf16-mixed --capacity 24Gi
  gradkeel plan ./llama --devices 8 --precision bf16 --strategy fsdp --capacity 80GB

Those ask whether training fits. For a file without --precision, it shows which rank owns what:
  gradkeel plan examples/models/vgg11.yaml --devices 3
  gradkeel plan model.safetensors --devices 4 --reserved 0=400Mi --capacity 3Gi
  gradkeel plan model.safetensors.index.json --devices 8 --optimizer adamw --explain lm_head.weight

To list the tensors of any PyTorch model, such as one with frozen weights and an adapter:
  json.dump([{"name": n, "shape": p.shape, "dtype": str(p.dtype), "requires_grad": p.requires_grad}
             for n, p in model.named_parameters()], open("model.json", "w")))help";

struct PlanOptions {
  std::string model;
  int device_count = 0;
  PlacementFlags placement;
  std::vector<std::string> capacities;
  std::string optimizer = "adamw";
  std::string precision = "auto";
  std::string strategy;
  bool bucket_view = false;
  bool state_only = false;
  std::string explained;
  std::string output = "table";
};

auto value_of(std::string_view flag, const auto& parse, const std::string& text) {
  try {
    return parse(text);
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat(flag, ": ", error.what()));
  }
}

std::string what_is_counted(const std::string& optimizer, uint64_t states, bool state_only) {
  if (states == 0) return cat("Counting the values: ", optimizer, " keeps no state.\n");
  return cat("Counting ", state_only ? "only " : "the values and ", optimizer, "'s state, ",
             counted(states, "tensor"), " for each parameter.\n");
}

std::vector<placement::Device> devices_of(int count, const std::vector<std::string>& capacity_flags) {
  std::vector<placement::Device> devices(count);
  for (int rank = 0; rank < count; ++rank) devices[rank].rank = rank;
  if (capacity_flags.empty()) return devices;
  const std::string text = join(capacity_flags, ",");
  try {
    const auto sizes = placement::parse_bytes_by_rank(
        text.find_first_of("=,") == std::string::npos ? cat("0-", count - 1, '=', text) : text, count);
    for (placement::Device& device : devices) {
      if (!sizes.contains(device.rank))
        throw InvalidInput(
            cat("rank ", device.rank, " has none; give one size for all, or RANK=SIZE for every rank"));
      device.capacity = sizes.at(device.rank);
      if (device.capacity == 0)
        throw InvalidInput("must be above 0; use --exclude for a rank that has no room");
    }
  } catch (const InvalidInput& error) {
    throw InvalidInput(cat("--capacity: ", error.what()));
  }
  return devices;
}

size_t index_of(const std::vector<Tensor>& tensors, const std::string& name) {
  const auto found = std::ranges::find(tensors, name, &Tensor::name);
  if (found != tensors.end()) return found - tensors.begin();
  const auto likeness = [&](const Tensor& tensor) {
    if (tensor.name.find(name) != std::string::npos) return std::ssize(name) + 1;
    return std::ranges::mismatch(name, tensor.name).in1 - name.begin();
  };
  throw InvalidInput(cat("--explain: the model has no tensor \"", name, "\"; give a whole name, such as ",
                         std::ranges::max_element(tensors, {}, likeness)->name));
}

// A line for each device and tensor. Tensors are in the planner's order, so the output does not depend on
// the file's.
std::string json_fields(const std::vector<Tensor>& tensors, const placement::Plan& plan,
                        const std::string& explanation) {
  std::vector<std::string> devices;
  devices.reserve(plan.devices.size());
  for (const placement::Device& device : plan.devices)
    devices.push_back(cat(R"({"rank": )", device.rank, R"(, "bytes": )", device.owned, '}'));
  std::vector<std::string> placed;
  for (const size_t index : placement::placement_order(tensors)) {
    std::vector<std::string> shards;
    for (const auto& [rank, offset, count] : plan.shards[index])
      shards.push_back(cat(R"({"rank": )", rank, R"(, "offset": )", offset, R"(, "count": )", count, '}'));
    placed.push_back(
        cat(R"({"name": )", to_text(tensors[index].name), R"(, "shards": [)", join(shards, ", "), "]}"));
  }
  return cat("\"devices\": [\n  ", join(devices, ",\n  "), "],\n \"tensors\": [\n  ", join(placed, ",\n  "),
             ']', explanation.empty() ? "" : ",\n \"explanation\": " + to_text(explanation));
}

void declare_plan_flags(Flags& flags, PlanOptions& options) {
  flags.required_text(
      "MODEL", options.model,
      "A Hugging Face model's folder, a .safetensors file, its index, or a YAML or JSON list of "
      "tensors (- for standard input)");
  flags.number("--devices", options.device_count, 1, kMaxWorldSize, "The number of ranks");
  flags.repeated("--capacity", options.capacities, "Each device's memory, such as 3Gi, or 0-1=16Gi,2=24Gi");
  flags.text(
      "--optimizer", options.optimizer,
      "Count this optimizer's state (default: adamw for training, else none): " + model::optimizer_names());
  flags.text(
      "--precision", options.precision,
      "auto (as saved, the default), fp32, bf16 or fp16 throughout, or bf16-mixed or fp16-mixed (autocast)");
  flags.choice("--strategy", options.strategy, {"balanced", "ddp", "fsdp"},
               "DDP with BalancedOptimizer (the default), DDP with a plain optimizer, or FSDP");
  flags.toggle("--bucket-view", options.bucket_view, "DDP has gradient_as_bucket_view=True");
  options.placement.add_to(flags);
  flags.toggle("--state-only", options.state_only,
               "With --optimizer, show just who owns its state, as BalancedOptimizer places it");
  flags.text("--explain", options.explained, "Say why this tensor lies where it does");
  flags.choice("-o,--output", options.output, {"table", "json"}, "The format (default: table)");
}

model::Strategy strategy_of(const PlanOptions& options) {
  if (options.strategy == "fsdp") return model::Strategy::kFsdp;
  return options.strategy == "ddp" ? model::Strategy::kDdp : model::Strategy::kBalanced;
}

void refuse_flags_without_effect(const Flags& flags, const PlanOptions& options) {
  if (options.device_count == 0)
    throw InvalidInput("--devices: is missing; say how many ranks share the model");
  if (options.state_only && !flags.given("--optimizer"))
    throw InvalidInput("--state-only: needs --optimizer, such as adam");
  if (options.state_only && (flags.given("--strategy") || options.bucket_view))
    throw InvalidInput(
        "--state-only: shows only BalancedOptimizer's state, so it takes no --strategy or --bucket-view");
  if (options.bucket_view && strategy_of(options) == model::Strategy::kFsdp)
    throw InvalidInput("--bucket-view: is an option of DDP, so it does not go with --strategy fsdp");
  for (const char* flag : {"--policy", "--ranks", "--exclude", "--explain"}) {
    if (flags.given(flag) && strategy_of(options) != model::Strategy::kBalanced)
      throw InvalidInput(
          cat(flag, ": needs --strategy balanced, since under ", options.strategy, " nothing is placed"));
  }
}

// The tensors and their owners, with the answer to --explain.
struct Ownership {
  Ownership(const Flags& flags, const PlanOptions& options, const placement::Rules& rules,
            std::vector<Tensor> costs)
      : tensors(std::move(costs)),
        plan(placement::plan(tensors, devices_of(options.device_count, options.capacities), rules)) {
    if (flags.given("--explain"))
      explanation = placement::explain(tensors, plan, rules, index_of(tensors, options.explained));
  }

  std::vector<Tensor> tensors;
  placement::Plan plan;
  std::string explanation;
};

// Returns the exit code: 1 if it does not fit.
int show_training(const PlanOptions& options, model::MemoryReport report, const Ownership& state,
                  const placement::Rules& rules) {
  using enum model::Strategy;
  for (const model::Strategy strategy : {kBalanced, kDdp, kFsdp}) {
    model::Training training = report.training;
    training.strategy = strategy;
    report.by_strategy[strategy] =
        model::training_memory(report.model.tensors, training, state.plan.devices, rules);
  }
  if (options.output == "json") {
    const bool is_placed = report.training.strategy == kBalanced;
    print(cat("{\"training\": ", model::as_json(report),
              is_placed ? ",\n " + json_fields(state.tensors, state.plan, state.explanation) : "", "}\n"));
  } else {
    print(cat(model::as_text(report), state.explanation.empty() ? "" : "\nOf the optimizer's state:\n",
              state.explanation));
  }
  return model::fits(report.devices()).value_or(true) ? 0 : 1;
}

}  // namespace

int plan(const std::vector<std::string>& arguments) {
  PlanOptions options;
  Flags flags("gradkeel plan",
              "Shows whether training a model fits the devices, or which rank would own each of its tensors.",
              kExamples);
  declare_plan_flags(flags, options);
  if (!flags.parse(arguments)) return 0;
  refuse_flags_without_effect(flags, options);
  const model::Optimizer optimizer = value_of("--optimizer", model::optimizer_named, options.optimizer);
  const model::Precision precision = value_of("--precision", model::precision_named, options.precision);
  const placement::Rules rules = options.placement.resolve(options.device_count);
  if (rules.policy == placement::Policy::kPinned && !rules.exclude.empty())
    warn(
        {"--exclude: has no effect, since under the policy pinned only the pinned ranks own anything; remove "
         "it"});

  std::error_code unknown;
  const bool is_trained = flags.given("--precision") || flags.given("--strategy") || options.bucket_view ||
                          (options.model != "-" && std::filesystem::is_directory(options.model, unknown));
  if (is_trained && !options.state_only) {
    model::MemoryReport report{.model = model::load(options.model, precision),
                               .precision = precision,
                               .training = {optimizer, strategy_of(options), options.bucket_view}};
    const Ownership state(flags, options, rules,
                          model::costs_of(report.model.tensors, optimizer.states, true));
    return show_training(options, std::move(report), state, rules);
  }

  const bool has_optimizer = flags.given("--optimizer");
  const uint64_t states = has_optimizer ? optimizer.states : 0;
  const Ownership owned(
      flags, options, rules,
      model::costs_of(is_trained ? model::load(options.model, precision).tensors : model::read(options.model),
                      states, options.state_only));
  placement::check_fit(owned.plan.devices, rules);
  if (options.output == "json") {
    print(cat('{', json_fields(owned.tensors, owned.plan, owned.explanation), "}\n"));
    return 0;
  }
  print(cat(has_optimizer ? what_is_counted(options.optimizer, states, options.state_only) : "",
            placement::report(owned.tensors, owned.plan, rules),
            has_optimizer && !options.state_only
                ? "Training holds more than these shards. To see whether it fits, add --precision auto.\n"
                : "",
            owned.explanation.empty() ? "" : "\n", owned.explanation));
  return 0;
}

}  // namespace gradkeel::cli
