#include "cli/cluster/follow.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <set>
#include <thread>

#include "cli/cluster/stored_job.h"
#include "cli/cluster/watch.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "operator/kube/backoff.h"
#include "operator/kube/client.h"
#include "operator/state/child.h"

namespace gradkeel::cluster {
namespace {

using End = FollowResult::End;

constexpr size_t kMostLogsAtOnce = 64;  // each is a connection to the API server, and from it to a kubelet
constexpr auto kWaitForLastLines = 5s;  // from trainers that still run when their job has ended
constexpr auto kWaitForOperator = 10s;

// Work that any thread hands to the one that runs it.
class TaskQueue {
 public:
  void post(std::function<void()> task) {
    const std::scoped_lock lock(mutex_);
    tasks_.push_back(std::move(task));
    posted_.notify_one();
  }

  // False if the deadline came first.
  bool run_next(Deadline deadline) {
    std::unique_lock lock(mutex_);
    if (!posted_.wait_until(lock, deadline, [&] { return !tasks_.empty(); })) return false;
    const std::function<void()> task = std::move(tasks_.front());
    tasks_.pop_front();
    lock.unlock();
    task();
    return true;
  }

 private:
  std::mutex mutex_;
  std::condition_variable posted_;
  std::deque<std::function<void()>> tasks_;
};

// A pod's log, from when its trainer has started until all of it has been read.
struct LogReader {
  explicit LogReader(PodLog pod_log) : log(std::move(pod_log)) {}

  PodLog log;
  std::stop_source is_complete;  // no more lines will be added to it
  std::jthread thread;           // none while it waits for its turn
};

class JobFollower {
 public:
  JobFollower(const Connection& connection, Json job, const FollowOptions& options)
      : connection_(connection), options_(options), job_(std::move(job)) {}
  JobFollower(const JobFollower&) = delete;
  JobFollower& operator=(const JobFollower&) = delete;

  ~JobFollower() {
    is_abandoned_ = true;
    end_streams_.request_stop();
    for (auto& [uid, reader] : readers_) reader.is_complete.request_stop();
  }

  FollowResult run() {
    take_job(job_);
    if (!end_ && Clock::now() < options_.deadline) start_watches();
    Deadline look_for_operator = Clock::now() + kWaitForOperator;
    while (!end_) {
      if (tasks_.run_next(std::min(options_.deadline, look_for_operator))) continue;
      if (Clock::now() >= options_.deadline) return {End::kTimedOut, job_};
      look_for_operator = kNever;
      if (at(job_, {"status", "phase"}).is_null())
        options_.on_note("no operator has seen the job yet; check that one runs, and serves this namespace");
    }
    if (options_.logs && end_ != End::kReaderLeft) read_last_lines();
    return {*end_, job_};
  }

 private:
  void start_watches() {
    const std::string uid = text_at(job_, {"metadata", "uid"});
    const std::string target = cat(kube::kTrainingJobs.path(connection_.name_space()),
                                   "?fieldSelector=metadata.name%3D", text_at(job_, {"metadata", "name"}));
    job_watch_ =
        std::jthread([this, uid, target](const std::stop_token& stop) { watch_job(uid, target, stop); });
    if (!options_.logs) return;
    pod_watch_ = std::jthread([this, pods = connection_.pods_target(job_)](const std::stop_token& stop) {
      watch_pods(pods, stop);
    });
  }

  // A later job of the same name has another UID.
  void watch_job(const std::string& uid, const std::string& target, const std::stop_token& stop) {
    const WatchHandlers handlers{
        [&](const Json& job) {
          if (text_at(job, {"metadata", "uid"}) == uid) tasks_.post([this, job] { take_job(job); });
        },
        [&](const std::string& deleted) {
          if (deleted == uid) tasks_.post([this] { end_ = end_.value_or(End::kDeleted); });
        },
        [&](const std::string& why) {
          post_note(cat("cannot reach the cluster: ", printable(why), "; trying again"));
        }};
    try {
      watch(connection_, target, {uid}, handlers, stop);
    } catch (const std::exception&) {
      tasks_.post([error = std::current_exception()] { std::rethrow_exception(error); });
    }
  }

  void watch_pods(const std::string& target, const std::stop_token& stop) {
    const WatchHandlers handlers{
        [&](const Json& pod) { tasks_.post([this, pod] { take_pod(pod); }); },
        [&](const std::string& uid) { tasks_.post([this, uid] { complete_log(uid); }); },
        [](const std::string& /*why*/) {}};  // the job's watch tells of an outage
    try {
      watch(connection_, target, {}, handlers, stop);
    } catch (const std::exception& error) {
      post_unreadable(cat("cannot watch the job's pods: ", printable(error.what())));
    }
  }

  void post_note(const std::string& text) {
    tasks_.post([this, text] { options_.on_note(text); });
  }

  void post_unreadable(const std::string& why) {
    tasks_.post([this, why] { options_.on_unreadable_log(why); });
  }

  void take_job(const Json& job) {
    if (end_) return;
    job_ = job;
    if (has_finished(job)) {
      end_ = End::kFinished;
    } else if (options_.logs && attempt_of(job) > options_.logs->last_attempt) {
      end_ = End::kAttemptOver;
    } else if (options_.on_status) {
      options_.on_status(job);
    }
  }

  void take_pod(const Json& pod) {
    const std::string uid = text_at(pod, {"metadata", "uid"});
    if (!seen_.contains(uid)) {
      std::optional<PodLog> log = PodLog::find(job_, pod, *options_.logs);
      if (!log) return;
      seen_.insert(uid);
      readers_.try_emplace(uid, *std::move(log));
      waiting_.push_back(uid);
    }
    if (const control::Pod state = control::summarize_pod(pod); end_ || state.trainer_ended || state.ended)
      complete_log(uid);
    start_readers();
  }

  void complete_log(const std::string& uid) {
    if (const auto found = readers_.find(uid); found != readers_.end())
      found->second.is_complete.request_stop();
  }

  // In a job that restarts in place any pod may have a given rank, so none can be left out for that.
  void start_readers() {
    while (!waiting_.empty() &&
           (options_.logs->rank >= 0 || readers_.size() - waiting_.size() < kMostLogsAtOnce)) {
      const std::string uid = waiting_.front();
      waiting_.pop_front();
      LogReader& reader = readers_.at(uid);
      reader.thread = std::jthread([this, uid, &reader](const std::stop_token& stop) {
        read_log(reader.log, reader.is_complete.get_token(), stop);
        tasks_.post([this, uid] {
          readers_.erase(uid);
          start_readers();
        });
      });
    }
    if (!waiting_.empty() && !end_ && !std::exchange(has_told_of_limit_, true)) {
      options_.on_note(cat("following ", kMostLogsAtOnce,
                           " pods at a time; the others' lines come once those have ended"));
    }
  }

  bool write_line(std::string_view line) {
    const std::scoped_lock lock(write_mutex_);
    try {
      return options_.write(line);
    } catch (const std::exception&) {
      tasks_.post([error = std::current_exception()] { std::rethrow_exception(error); });
      return false;
    }
  }

  // A stream may end early, so the last read is one that has begun after the log was complete.
  void read_log(PodLog& log, const std::stop_token& is_complete, const std::stop_token& stop) {
    const LineWriter write = [this](std::string_view line) { return write_line(line); };
    kube::Backoff backoff(500ms, 10s);
    for (bool is_last = false; !is_last && !is_abandoned_; sleep_for(is_complete, backoff.next())) {
      is_last = is_complete.stop_requested();
      try {
        if (!log.read(connection_, !is_last, write, is_last ? stop : end_streams_.get_token()))
          return tasks_.post([this] { end_ = End::kReaderLeft; });
      } catch (const std::exception& error) {
        const auto* refusal = dynamic_cast<const kube::ApiError*>(&error);
        if (refusal != nullptr && refusal->code == kube::kNotFound) return;  // the pod has been deleted
        if (is_last || is_final_refusal(error)) return post_unreadable(log.describe_failure(error));
      }
    }
  }

  // The watch of the pods may lag behind that of the job, so they are listed once more.
  void read_last_lines() {
    pod_watch_ = {};
    for (auto& [uid, reader] : readers_) reader.is_complete.request_stop();
    Json pods;
    try {
      pods = connection_.list_pods(job_);
    } catch (const Error& error) {
      options_.on_unreadable_log(cat("cannot list the job's pods: ", printable(error.what())));
    }
    for (const Json& pod : pods) take_pod(pod);
    const Deadline last_call = Clock::now() + kWaitForLastLines;
    while (!readers_.empty() && end_ != End::kReaderLeft) {
      if (!tasks_.run_next(end_streams_.stop_requested() ? kNever : last_call)) end_streams_.request_stop();
    }
  }

  const Connection& connection_;
  const FollowOptions& options_;
  TaskQueue tasks_;
  std::mutex write_mutex_;
  std::stop_source end_streams_;
  std::atomic<bool> is_abandoned_ = false;

  // Only the calling thread uses these.
  Json job_;
  std::optional<End> end_;
  std::set<std::string> seen_;       // the UIDs of the pods that have had a reader
  std::deque<std::string> waiting_;  // those whose reader has no thread yet
  bool has_told_of_limit_ = false;

  // Last, so that their threads end before all else goes.
  std::map<std::string, LogReader> readers_;  // by UID
  std::jthread job_watch_;
  std::jthread pod_watch_;
};

}  // namespace

FollowResult follow(const Connection& connection, const Json& job, const FollowOptions& options) {
  return JobFollower(connection, job, options).run();
}

}  // namespace gradkeel::cluster
