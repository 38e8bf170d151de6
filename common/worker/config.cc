#include "common/worker/config.h"

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <set>

#include "common/error/error.h"
#include "common/flags/flags.h"
#include "common/job/cause.h"
#include "common/text/spelling.h"
#include "common/text/text.h"

namespace gradkeel {
namespace {

using Document = nlohmann::json;

constexpr size_t kLongestArgument = (size_t{128} << 10) - 1;
constexpr size_t kLongestQuote = 200;

// Converts a member to and from the text of its flag. `type` is the JSON type that it has in the document.
struct Codec {
  enum class Type : uint8_t { kString, kNumber, kBoolean };

  Type type = Type::kString;
  std::function<std::string(const WorkerConfig&)> write;
  std::function<void(const std::string&, WorkerConfig&)> read;  // throws InvalidInput
};

Codec text(std::string WorkerConfig::* member) {
  return {Codec::Type::kString, [=](const WorkerConfig& config) { return config.*member; },
          [=](const std::string& value, WorkerConfig& config) { config.*member = value; }};
}

int number_between(const std::string& value, int least, int most) {
  const std::optional<int64_t> parsed = parse_integer(value);
  if (!parsed || *parsed < least || *parsed > most)
    throw InvalidInput(cat("must be a whole number from ", least, " to ", most, ", not ", value));
  return static_cast<int>(*parsed);
}

Codec number(int WorkerConfig::* member, int least, int most) {
  return {Codec::Type::kNumber, [=](const WorkerConfig& config) { return cat(config.*member); },
          [=](const std::string& value, WorkerConfig& config) {
            config.*member = number_between(value, least, most);
          }};
}

Codec seconds(std::chrono::seconds WorkerConfig::* member, int least) {
  return {Codec::Type::kNumber, [=](const WorkerConfig& config) { return cat((config.*member).count()); },
          [=](const std::string& value, WorkerConfig& config) {
            config.*member = std::chrono::seconds(number_between(value, least, INT32_MAX));
          }};
}

Codec choice(bool WorkerConfig::* member, const char* if_false, const char* if_true) {
  return {Codec::Type::kString,
          [=](const WorkerConfig& config) { return config.*member ? if_true : if_false; },
          [=](const std::string& value, WorkerConfig& config) {
            if (value != if_false && value != if_true)
              throw InvalidInput(cat("must be ", if_false, " or ", if_true, ", not ", value));
            config.*member = value == if_true;
          }};
}

// A setting that is `none` unless it has its one other value.
template <typename Enum>
Codec link_setting(Enum LinkSettings::* member, Enum other) {
  return {Codec::Type::kString,
          [=](const WorkerConfig& config) { return cat(name_of(config.links.*member)); },
          [=](const std::string& value, WorkerConfig& config) {
            if (value != name_of(Enum::kNone) && value != name_of(other))
              throw InvalidInput(cat("must be none or ", name_of(other), ", not ", value));
            config.links.*member = value == name_of(other) ? other : Enum::kNone;
          }};
}

// Its flag takes no value, so the default must be false. Use `choice` for a default of true.
Codec toggle(bool WorkerConfig::* member) {
  Codec codec = choice(member, "false", "true");
  codec.type = Codec::Type::kBoolean;
  return codec;
}

Codec address(Address WorkerConfig::* member) {
  return {Codec::Type::kString,
          [=](const WorkerConfig& config) {
            return (config.*member).host.empty() ? "" : (config.*member).to_string();
          },
          [=](const std::string& value, WorkerConfig& config) { config.*member = Address::parse(value); }};
}

Codec exit_codes() {
  return {Codec::Type::kString,
          [](const WorkerConfig& config) {
            std::string codes;
            for (const int code : config.fatal_exit_codes) codes += cat(codes.empty() ? "" : ",", code);
            return codes;
          },
          [](const std::string& value, WorkerConfig& config) {
            for (const std::string& code : split(value, ','))
              config.fatal_exit_codes.push_back(number_between(code, 1, 255));
          }};
}

Codec rank_map() {
  return {Codec::Type::kString, [](const WorkerConfig& config) { return config.ranks.to_string(); },
          [](const std::string& value, WorkerConfig& config) { config.ranks = RankMap::parse(value); }};
}

Codec worker_number() {
  Codec codec = number(&WorkerConfig::worker, 0, kMaxWorldSize);
  codec.read = [](const std::string& value, WorkerConfig& config) {
    config.worker = number_between(value, 0, config.ranks.workers() - 1);
  };
  return codec;
}

Codec placement_rules() {
  return {Codec::Type::kString,
          [](const WorkerConfig& config) { return placement::to_word(config.placement); },
          [](const std::string& value, WorkerConfig& config) {
            config.placement = placement::from_word(value, config.ranks.world_size());
          }};
}

enum class ReadBy : uint8_t { kLauncher, kSidecar, kBoth };

struct Setting {
  bool is_read_by(WorkerProgram program) const {
    return read_by != (program == WorkerProgram::kLauncher ? ReadBy::kSidecar : ReadBy::kLauncher);
  }

  // Empty if it has its default, and can be left out.
  std::optional<std::string> value_in(const WorkerConfig& config) const {
    std::string value = codec.write(config);
    if (value == (required ? "" : codec.write({}))) return std::nullopt;
    return value;
  }

  const char* key = nullptr;
  const char* flag = nullptr;
  ReadBy read_by = ReadBy::kBoth;
  Codec codec;
  const char* help = nullptr;
  bool required = false;
};

// The one list of the settings. They are read in this order, so `ranks` precedes those that it bounds.
const std::vector<Setting>& settings() {
  using C = WorkerConfig;
  using enum ReadBy;
  constexpr bool kRequired = true;
  constexpr const char* kViewHelp = "exact: fail unless these are the only visible GPUs; or wider (default)";
  static const std::vector<Setting> kTable{
      {"job", "--job", kSidecar, text(&C::job_name), "The job's name, for metrics", kRequired},
      {"jobId", "--job-id", kSidecar, text(&C::job_id), "Tells this job from any other of that name",
       kRequired},
      {"ranks", "--ranks", kBoth, rank_map(), "Ranks per worker, such as 1,8x100", kRequired},
      {"worker", "--worker", kBoth, worker_number(), "This worker's number"},
      {"attempt", "--attempt", kBoth, number(&C::attempt, 0, INT32_MAX), "The attempt's number"},
      {"node", "--node", kSidecar, text(&C::node),
       "This machine's name, for metrics (default: $GRADKEEL_NODE)"},
      {"pod", "--pod", kLauncher, text(&C::pod), "This pod's name, for messages", kRequired},
      {"master", "--master", kLauncher, address(&C::master), "HOST:PORT of the rendezvous", kRequired},
      {"socket", "--socket", kBoth, text(&C::socket_path), "Where the ranks connect to the sidecar",
       kRequired},
      {"peers", "--peers", kSidecar, text(&C::peers),
       "HOST:PORT of each worker's sidecar, or one with {} for the worker's number"},
      {"peerFd", "--peer-fd", kSidecar, number(&C::peer_fd, 3, INT32_MAX),
       "A listening socket, in place of this worker's port in --peers"},
      {"metricsHost", "--metrics-host", kSidecar, text(&C::metrics_host),
       "The address to serve /metrics on (default: all)"},
      {"metricsPort", "--metrics-port", kSidecar, number(&C::metrics_port, 0, 65535),
       "Its port (default: a free one)"},
      {"terminationLog", "--termination-log", kLauncher, text(&C::termination_log),
       "A file for the cause of a failure"},
      {"launch", "--launch", kLauncher, choice(&C::per_pod, "perRank", "perPod"),
       "perRank (default) or perPod"},
      {"graceSeconds", "--grace", kLauncher, seconds(&C::grace, 0),
       "Seconds between asking ranks to stop and killing them (default: 30)"},
      {"startTimeoutSeconds", "--start-timeout", kBoth, seconds(&C::start_timeout, 1),
       "Seconds that workers and ranks may take to meet (default: 600)"},
      {"hangTimeoutSeconds", "--hang-timeout", kSidecar, seconds(&C::hang_timeout, 1),
       "Seconds that ranks wait for an absent one (default: their process group's timeout)"},
      {"stallTimeoutSeconds", "--stall-timeout", kSidecar, seconds(&C::stall_timeout, 1),
       "Seconds for which no collective may finish anywhere (default: any time)"},
      {"restartStrategy", "--restart-strategy", kBoth, choice(&C::restarts_in_place, "Recreate", "InPlace"),
       "Recreate (default): run one attempt; or InPlace"},
      {"warmStandby", "--standby", kLauncher, choice(&C::warm_standby, "off", "on"),
       "on (default): keep a Python process ready for each rank that restarts in place; or off"},
      {"backoffLimit", "--backoff-limit", kBoth, number(&C::backoff_limit, 0, INT32_MAX),
       "Failures after which a job still restarts in place (default: 0)"},
      {"fatalExitCodes", "--fatal-exit-codes", kSidecar, exit_codes(),
       "Exit codes after which it does not, such as 2,42"},
      {"member", "--member", kSidecar, text(&C::member), "This worker's name in the list of members"},
      {"membersFile", "--members-file", kSidecar, text(&C::members_file),
       "Where that list appears, if this worker is its first"},
      {"replaceable", "--replaceable", kSidecar, toggle(&C::is_replaceable),
       "Wait for a new list when a member has gone, and do not give up"},
      {"gpus", "--gpus", kBoth, text(&C::gpus),
       "The ranks' GPUs in rank order, as UUIDs or the node's indices, or all (default: CPU ranks)"},
      {"launcherGpuView", "--gpu-view", kLauncher, choice(&C::launcher_sees_only_its_gpus, "wider", "exact"),
       kViewHelp},
      {"sidecarGpuView", "--gpu-view", kSidecar, choice(&C::sidecar_sees_only_its_gpus, "wider", "exact"),
       kViewHelp},
      {"gpuIndices", "--gpu-indices", kBoth, text(&C::gpu_indices),
       "The node's indices of the GPUs, for labels and messages"},
      {"gpuVisibility", "--gpu-visibility", kLauncher, choice(&C::own_gpu_only, "pod", "own"),
       "pod (default): a rank sees the pod's GPUs; own: only its own"},
      {"aggregation", "--aggregation", kSidecar, choice(&C::aggregates, "none", "sidecar"),
       "sidecar (default), or none to leave reduction to the framework"},
      {"compression", "--compression", kSidecar,
       link_setting(&LinkSettings::compression, Compression::kBfloat16),
       "none (default), or bfloat16: float32 sums and means cross between workers at half size"},
      {"encryption", "--encryption", kSidecar, link_setting(&LinkSettings::encryption, Encryption::kTls),
       "none (default), or tls between sidecars"},
      {"intercept", "--intercept", kLauncher, toggle(&C::intercepts),
       "Serve NCCL and Gloo groups through the sidecar"},
      {"watch", "--watch", kBoth, choice(&C::watches, "off", "on"),
       "on (default): watch the NCCL calls that GPU ranks make themselves; or off"},
      {"mps", "--mps", kSidecar, toggle(&C::needs_mps), "Fail unless CUDA shares the GPUs through MPS"},
      {"placement", "--placement", kSidecar, placement_rules(),
       "POLICY;RANKS;EXCLUDE;RESERVED, each as gradkeel run takes it"},
  };
  return kTable;
}

// A value that has yet to be checked, and what a message calls it: the flag, or the document's key.
struct GivenValue {
  std::string name;
  std::string text;
};

using GivenValues = std::map<const Setting*, GivenValue>;

std::string in_document(std::string_view key) {
  return cat("--config: ", printable(key.substr(0, kLongestQuote)));
}

// Nesting is refused as it starts, so it costs no memory.
Document parse_flat_object(std::string_view json) {
  std::set<std::string> keys;
  std::string last_key;
  const auto check = [&](int depth, Document::parse_event_t event, const Document& parsed) {
    using enum Document::parse_event_t;
    if (depth == 0 && (event == array_start || event == value))
      throw InvalidInput("--config: must be a JSON object of settings");
    if (depth > 0 && (event == array_start || event == object_start))
      throw InvalidInput(in_document(last_key) + ": must be a single value, not a list or an object");
    if (event == key) {
      last_key = parsed.get<std::string>();
      if (!keys.insert(last_key).second) throw InvalidInput(in_document(last_key) + ": is given twice");
    }
    return true;
  };
  try {
    return Document::parse(json, check);
  } catch (const Document::exception& error) {
    throw InvalidInput("--config: is not JSON: " +
                       printable(std::string_view(error.what()).substr(0, kLongestQuote)));
  }
}

const Setting& setting_named(const std::string& key) {
  std::vector<std::string> keys;
  for (const Setting& setting : settings()) {
    if (key == setting.key) return setting;
    keys.emplace_back(setting.key);
  }
  throw InvalidInput(cat(in_document(key), ": unknown setting; ",
                         suggestion(key, keys, "the sidecar's image may be older than the operator")));
}

std::string flag_text_of(const Document& value, const Setting& setting) {
  const auto require = [&](bool holds, const char* what) {
    if (holds) return;
    throw InvalidInput(cat(in_document(setting.key), ": must be ", what, ", not ",
                           printable(value.dump().substr(0, kLongestQuote))));
  };
  if (setting.codec.type == Codec::Type::kString) {
    require(value.is_string(), "a string");
    std::string string = value.get<std::string>();
    require(string.find('\0') == std::string::npos, "a string without a null character");
    return string;
  }
  if (setting.codec.type == Codec::Type::kNumber) require(value.is_number_integer(), "a whole number");
  if (setting.codec.type == Codec::Type::kBoolean) require(value.is_boolean(), "true or false");
  return value.dump();
}

GivenValues values_in_document(std::string_view json) {
  if (!fits_one_argument(json)) throw InvalidInput("--config: must be shorter than 128 KiB");
  const Document document = parse_flat_object(json);
  GivenValues values;
  for (const auto& [key, value] : document.items()) {
    const Setting& setting = setting_named(key);
    values[&setting] = {in_document(key), flag_text_of(value, setting)};
  }
  return values;
}

WorkerConfig config_from(const GivenValues& values, WorkerProgram program, bool has_document) {
  WorkerConfig config;
  for (const Setting& setting : settings()) {
    const auto given = values.find(&setting);
    if (setting.required && setting.is_read_by(program) &&
        (given == values.end() || given->second.text.empty()))
      throw InvalidInput((has_document ? in_document(setting.key) : setting.flag) + " is required");
    if (given == values.end()) continue;
    try {
      setting.codec.read(given->second.text, config);
    } catch (const InvalidInput& error) {
      throw InvalidInput(cat(given->second.name, ": ", printable(error.what())));
    }
  }
  return config;
}

}  // namespace

std::string to_document(const WorkerConfig& config) {
  Document document = Document::object();
  for (const Setting& setting : settings()) {
    if (const std::optional<std::string> value = setting.value_in(config))
      document[setting.key] =
          setting.codec.type == Codec::Type::kString ? Document(*value) : Document::parse(*value);
  }
  return document.dump(-1, ' ', false, Document::error_handler_t::replace);
}

WorkerConfig from_document(std::string_view json, WorkerProgram program) {
  return config_from(values_in_document(json), program, true);
}

std::vector<std::string> to_flags(const WorkerConfig& config, WorkerProgram program) {
  std::vector<std::string> words;
  for (const Setting& setting : settings()) {
    const std::optional<std::string> value =
        setting.is_read_by(program) ? setting.value_in(config) : std::nullopt;
    if (!value) continue;
    words.emplace_back(setting.flag);
    if (setting.codec.type != Codec::Type::kBoolean) words.push_back(*value);
  }
  return words;
}

bool fits_one_argument(std::string_view document) { return document.size() <= kLongestArgument; }

std::vector<std::string> to_arguments(const WorkerConfig& config, WorkerProgram program) {
  std::string document = to_document(config);
  if (!fits_one_argument(document)) return to_flags(config, program);
  return {"--config", std::move(document)};
}

WorkerConfigFlags::WorkerConfigFlags(Flags& flags, WorkerProgram program)
    : flags_(flags), program_(program), values_(settings().size()) {
  flags.text("--config", document_, "The worker's settings as one JSON object. A flag replaces its setting");
  for (size_t row = 0; row < values_.size(); ++row) {
    const Setting& setting = settings()[row];
    if (!setting.is_read_by(program)) continue;
    if (setting.codec.type == Codec::Type::kBoolean) {
      flags.toggle(setting.flag, values_[row].toggle, setting.help);
    } else {
      flags.text(setting.flag, values_[row].text, setting.help);
    }
  }
}

WorkerConfig WorkerConfigFlags::read() const {
  const bool has_document = flags_.given("--config");
  GivenValues values = has_document ? values_in_document(document_) : GivenValues();
  for (size_t row = 0; row < values_.size(); ++row) {
    const Setting& setting = settings()[row];
    if (!setting.is_read_by(program_) || !flags_.given(setting.flag)) continue;
    const char* toggled = values_[row].toggle ? "true" : "false";
    values[&setting] = {setting.flag,
                        setting.codec.type == Codec::Type::kBoolean ? toggled : values_[row].text};
  }
  return config_from(values, program_, has_document);
}

}  // namespace gradkeel
