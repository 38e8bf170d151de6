// Any text as a flag's value, a variable, a termination message, a rank's output or a page of metrics.
#include "cli/local/gpu_queue.h"
#include "cli/local/slurm.h"
#include "cli/top/samples.h"
#include "common/gpu/names.h"
#include "common/job/cause.h"
#include "common/job/nested_launcher.h"
#include "common/job/rank_map.h"
#include "common/placement/rules.h"
#include "common/text/text.h"
#include "common/worker/config.h"
#include "common/worker/progress.h"
#include "common/worker/restarts.h"
#include "fuzz/fuzz.h"
#include "operator/kube/timestamp.h"
#include "operator/render/ports.h"
#include "trainer/launcher/console.h"
#include "trainer/launcher/signalled_stacks.h"
#include "trainer/launcher/tail.h"

namespace gradkeel {
namespace {

void as_flag(std::string_view text) {
  constexpr int kWorld = 16;
  placement::Rules rules;
  if (accepts([&] { rules = placement::from_word(text, kWorld); }))
    ensure(placement::from_word(placement::to_word(rules), kWorld) == rules);
  accepts([&] { ensure(placement::parse_bytes(text) <= placement::kMaxBytes); });
  accepts([&] { ensure(RankMap::parse(text).world_size() <= kMaxWorldSize); });
  accepts([&] { ensure(Address::parse(text, 1).port <= 65535); });
  accepts([&] { gpu::parse_names(text, "--gpus"); });
  render::PortRange::parse(text);
  if (WorkerConfig config; accepts([&] { config = from_document(text, WorkerProgram::kSidecar); }))
    ensure(to_document(from_document(to_document(config), WorkerProgram::kSidecar)) == to_document(config));
  launcher_problem({"sh", "-c", std::string(text)}, false, 2);
}

void as_slurms_variables(std::string_view text) {
  Environment environment{
      {"SLURM_JOB_ID", "1"}, {"SLURM_STEP_ID", "0"}, {"SLURM_PROCID", "1"}, {"SLURM_STEP_NUM_TASKS", "2"}};
  const std::vector<std::string> words = split(text, ' ');
  environment["SLURM_STEP_NODELIST"] = words.empty() ? "" : words[0];
  if (words.size() > 1) environment["SLURM_STEP_RESV_PORTS"] = words[1];
  accepts([&] { cli::slurm_task(environment, false); });
}

void as_restart_document(std::string_view text) {
  if (MemberList list; accepts([&] { list = read_member_list(text); }))
    ensure(read_member_list(to_document(list)) == list);
  accepts([&] { ensure(read_restart_status(text).counts.restarts() >= 0); });
  read_pod_exit(text);
  read_final_progress(text);
  if (const auto progress = read_progress(text)) ensure(progress->seconds_left().value_or(0) >= 0);
  ensure(read_pod_exit(termination_message({.text = std::string(text)}, {})) == PodExit());
}

void as_output(std::string_view text) {
  const std::string shown = printable(text);
  ensure(printable(shown) == shown);
  ensure(Cause::parse(text).to_string().size() <= Cause::kMaxBytes);

  // Whatever a rank has written cannot pass for the rest of its cause.
  const Cause read = Cause::parse(Cause{Cause::Kind::kRankFailed, std::string(text), 3, 2, 1}.to_string());
  ensure(read.kind == Cause::Kind::kRankFailed && read.code == 3 && read.rank == 2);

  Tail tail;
  Console console([](int, std::string_view) {});
  Console::Source& source = console.add_source("[rank 0] ", 1, text.size() % 2 == 0);
  for (const std::string_view half : {text.substr(0, text.size() / 2), text.substr(text.size() / 2)}) {
    tail.feed(half);
    console.feed(source, half);
  }
  console.end(source);
  ensure(tail.lines().find('\033') == std::string::npos);
}

}  // namespace

void fuzz(std::string_view input) {
  as_flag(input);
  as_slurms_variables(input);
  as_restart_document(input);
  as_output(input);
  top::parse_samples(input);
  if (const std::optional<cli::QueueEntry> entry = cli::parse_queue_entry(input)) ensure(entry->pid > 0);
  ensure(as_traceback(input).size() <= 1200);
  kube::parse_timestamp(std::string(input));
}

}  // namespace gradkeel
