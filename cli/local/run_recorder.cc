#include "cli/local/run_recorder.h"

#include <sys/mman.h>
#include <unistd.h>

#include <array>
#include <cmath>

#include "cli/records/summary.h"
#include "cli/top/job_metrics.h"
#include "common/http/http.h"
#include "common/text/text.h"
#include "common/worker/placeholders.h"

namespace gradkeel::cli {

using records::RunState;

struct RunRecorder::Shared {
  using Text = std::array<char, Cause::kMaxBytes + 1>;

  static void set(Text& to, std::string_view text) { to.at(text.copy(to.data(), to.size() - 1)) = '\0'; }

  int attempt = 0;
  bool has_started_a_rank = false;
  bool was_stopped = false;
  bool has_warned = false;
  Text cause{};  // of the latest round's end
  Text loss{};   // why something was not recorded
  std::array<records::RankFigures, kMaxWorldSize> figures{};
};

namespace {

constexpr auto kFlushPeriod = 5s;
constexpr auto kLastScrapeTimeout = 1s;
constexpr size_t kLongestRecordedCommand = 65536;

// For how long other machines take the run for alive: usually, and before a step in which it cannot say so.
constexpr auto kAliveFor = 120s;
constexpr auto kAliveForExitPrograms = 40min;
constexpr auto kAliveBeyondStartTimeout = 10min;

template <typename T>
std::shared_ptr<T> share_with_children() {
  void* const memory = ::mmap(nullptr, sizeof(T), PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  if (memory == MAP_FAILED) throw_errno("cannot map memory");
  return {new (memory) T(), [](T* shared) { ::munmap(shared, sizeof(T)); }};
}

void print_warning(const std::string& text) {
  write_all(STDERR_FILENO, cat("gradkeel: warning: ", printable(text), '\n'));
}

std::vector<std::string> recorded_command(const Command& command) {
  std::vector<std::string> words;
  size_t room = kLongestRecordedCommand;
  for (const std::string& word : fill_placeholders(command, {}).argv) {
    words.push_back(word.size() < room ? word : word.substr(0, room) + "...");
    if (word.size() >= room) break;
    room -= word.size() + 1;
  }
  return words;
}

records::WantedName wanted_name(const std::string& name, const LocalJob& job) {
  if (name.empty()) {
    return {records::name_stem(job.spec_text.empty() ? job.command.argv : std::vector{job.config.job_name}),
            true};
  }
  // Slurm runs the same script again when it requeues a job.
  const int64_t requeues = parse_integer(get_env("SLURM_RESTART_COUNT").value_or("")).value_or(0);
  if (requeues <= 0) return {name};
  const std::string suffix = cat(".requeue-", requeues);
  return {name.substr(0, records::kLongestName - suffix.size()) + suffix};
}

}  // namespace

RunRecorder::RunRecorder(const std::string& name, const LocalJob& job, int worker, const std::string& master)
    : start_timeout_(job.config.start_timeout), shared_(share_with_children<Shared>()) {
  std::error_code ignored;
  const records::fs::path here = records::fs::current_path(ignored);
  const std::optional<std::string> slurm_job = get_env("SLURM_JOB_ID");
  record_ = {.command = recorded_command(job.command),
             .directory = job.command.directory.empty() ? here : here / job.command.directory,
             .host = host_name(),
             .pid = ::getpid(),
             .ranks = job.config.ranks,
             .per_pod = job.config.per_pod,
             .worker = worker,
             .master = master,
             .slurm_step = slurm_job ? cat(*slurm_job, '.', get_env("SLURM_STEP_ID").value_or("batch")) : "",
             .state = RunState::kWaiting,
             .started_ms = records::now_ms()};
  try {
    writer_.emplace(records::store_folder(), wanted_name(name, job), record_);
  } catch (const InvalidInput&) {
    throw;
  } catch (const Error& error) {
    print_warning(
        cat("this run is not recorded: ", error.what(), "; XDG_STATE_HOME can name another folder"));
    return;
  }
  // Usually runs do this as they end, which those that are killed cannot.
  if (worker <= 0 && records::run_names(writer_->store()).size() > records::StoreLimits().runs + 10)
    records::remove_old_runs(writer_->store());
}

void RunRecorder::keep_waiting() {
  if (writer_) writer_->renew(kAliveFor);
}

void RunRecorder::start(const ClaimedGpus& claimed) {
  for (const auto& [worker, devices] : claimed.by_worker) {
    for (int rank = record_.ranks.first_rank(worker); const gpu::Device& device : devices)
      record_.gpus[rank++] = {device.index, device.uuid, device.name};
  }
  record_.state = RunState::kRunning;
  record_.started_ms = records::now_ms();
  save();
  if (writer_) writer_->renew(start_timeout_ + kAliveBeyondStartTimeout);
}

void RunRecorder::begin_round(Children& children, int first_attempt) {
  children_ = &children;
  children.observe(*this);
  Shared::set(shared_->cause, "");
  begin_attempt(first_attempt);
}

void RunRecorder::begin_attempt(int attempt) {
  const bool is_later = attempt != record_.attempt;
  record_.attempt = shared_->attempt = attempt;
  if (!writer_) return;
  if (!log_) {
    const int workers = record_.ranks.workers();
    const int processes = (record_.per_pod ? workers : record_.ranks.world_size()) + workers;
    log_.emplace(writer_->folder(),
                 records::LogLimits::shared_by(processes, record_.worker < 0 ? 1 : workers));
  }
  with_log([&](records::LogWriter& log) { log.begin_attempt(attempt); });
  if (is_later) save();
}

void RunRecorder::on_output(const std::string& name, int fd, std::string_view text) {
  with_log([&](records::LogWriter& log) { log.write(name, fd, text, records::now_ms()); });
}

void RunRecorder::on_rank_start(const Child& rank, pid_t pid) {
  shared_->has_started_a_rank = true;
  first_ranks_[pid] = rank.first_rank;
  const auto attempt =
      static_cast<int>(parse_integer(rank.command.environment.at("GRADKEEL_ATTEMPT")).value_or(0));
  if (attempt != record_.attempt) begin_attempt(attempt);
}

void RunRecorder::on_exit(pid_t pid, uint64_t peak_bytes) {
  const auto rank = first_ranks_.extract(pid);
  if (!rank) return;
  uint64_t& peak = shared_->figures.at(rank.mapped()).peak_bytes;
  peak = std::max(peak, peak_bytes);
}

void RunRecorder::on_poll() {
  if (Clock::now() >= next_flush_) {
    next_flush_ = Clock::now() + kFlushPeriod;
    with_log([](records::LogWriter& log) { log.flush(records::now_ms()); });
    if (writer_ && !have_ranks_ended_) writer_->renew(kAliveFor);
  }
  if (const std::optional<std::string> warning = take_warning())
    children_->output().report("warning: " + *warning);
}

void RunRecorder::end_ranks(const Outcome& outcome, const std::vector<int>& metrics_ports) {
  have_ranks_ended_ = true;
  if (outcome.cause) Shared::set(shared_->cause, outcome.cause->text);
  shared_->was_stopped = outcome.cause && outcome.cause->kind == Cause::Kind::kInterrupted;
  if (children_->has_parent_died()) return;
  if (writer_) writer_->renew(kAliveForExitPrograms);
  if (outcome.has_lost_sidecar) return;
  try {
    for (const int port : metrics_ports) {
      if (port != 0) add_metrics(port);
    }
  } catch (const Error&) {
    return;  // the summary does without the figures of a sidecar that does not answer
  }
}

void RunRecorder::add_metrics(int port) {
  top::JobMetrics metrics;
  metrics.add(top::parse_samples(http::Client(cat("http://", kLoopback, ':', port), {})
                                     .send({.target = "/metrics", .read_timeout = kLastScrapeTimeout})
                                     .body));
  for (const auto& [number, rank] : metrics.ranks) {
    if (number >= record_.ranks.world_size()) continue;
    records::RankFigures& figures = shared_->figures.at(number);
    if (rank.on_gpu) figures.peak_gpu_bytes = std::max(figures.peak_gpu_bytes, rank.peak);
    if (!rank.calls.empty() || rank.late_seconds > 0)
      figures.late_ms = std::max<int64_t>(figures.late_ms, 0) + std::llround(rank.late_seconds * 1000);
  }
}

void RunRecorder::end_round() {
  with_log([](records::LogWriter& log) { log.finish(records::now_ms()); });
  shared_->was_stopped = shared_->was_stopped || children_->interruption() != 0;
  if (writer_) writer_->renew(children_->has_parent_died() ? 0s : start_timeout_ + kAliveBeyondStartTimeout);
}

void RunRecorder::finish(int exit_code, const std::string& cause) {
  const Shared& shared = *shared_;
  if (exit_code == 2 && !shared.has_started_a_rank) {
    if (writer_) writer_->discard();
    return;
  }
  record_.state = shared.was_stopped ? RunState::kStopped
                  : exit_code == 0   ? RunState::kSucceeded
                                     : RunState::kFailed;
  record_.exit_code = exit_code;
  record_.cause = cause.empty() ? shared.cause.data() : cause;
  if (record_.cause.empty() && exit_code == 128 + SIGKILL) {
    record_.state = RunState::kKilled;
    record_.cause = "the process that supervised the ranks was killed by SIGKILL";
  }
  record_.ended_ms = records::now_ms();
  record_.attempt = shared.attempt;
  for (int rank = 0; rank < record_.ranks.world_size(); ++rank) {
    if (shared.figures.at(rank) != records::RankFigures()) record_.figures[rank] = shared.figures.at(rank);
  }
  if (writer_) record_.output_bytes = records::bytes_under(writer_->folder());
  save();
  // A run that was told to stop does not wait for a reader that has stalled.
  if (wait_ready(STDERR_FILENO, POLLOUT, shared.was_stopped ? Clock::now() + 100ms : kNever)) {
    if (const std::optional<std::string> warning = take_warning()) print_warning(*warning);
    if (shared.has_started_a_rank) write_all(STDERR_FILENO, records::closing_summary(name(), record_));
  }
  if (writer_ && record_.worker <= 0) records::remove_old_runs(writer_->store());
}

void RunRecorder::with_log(const std::function<void(records::LogWriter&)>& write) {
  try {
    if (log_) write(*log_);
  } catch (const Error& error) {
    log_.reset();
    note_loss(error.what());
  }
}

void RunRecorder::save() {
  record_.output_error = shared_->loss.data();
  try {
    if (writer_) writer_->save(record_);
  } catch (const Error& error) {
    note_loss(error.what());
  }
}

void RunRecorder::note_loss(const std::string& why) {
  if (shared_->loss.front() == '\0') Shared::set(shared_->loss, why);
}

std::optional<std::string> RunRecorder::take_warning() {
  if (shared_->loss.front() == '\0' || std::exchange(shared_->has_warned, true)) return std::nullopt;
  return cat("the record of this run is incomplete: ", shared_->loss.data());
}

}  // namespace gradkeel::cli
