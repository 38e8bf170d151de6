// Asks one sidecar of each job the same question again and again, and keeps the latest answer. The requests
// go out on four threads of the poller's own, so a pod that does not answer delays no job. Any thread may
// call it. sidecar_questions.h has the questions.
#pragma once

#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/os/net.h"
#include "common/os/thread.h"
#include "operator/kube/work_queue.h"
#include "operator/state/child.h"

namespace gradkeel::control {

struct PollTarget {
  Address sidecar;
  std::optional<Address> other;  // another pod's sidecar, for a question that needs one
  int version = 0;               // of the list of members that the pod has been given
};

template <typename Answer>
struct PollResult {
  Answer answer;
  bool is_news = false;               // the job must be reconciled
  std::optional<Milliseconds> pause;  // until the next poll. If it is empty, the poller backs off
};

template <typename Answer>
struct Question {  // NOLINT(*-member-init): a Backoff has no default, so it cannot be left out
  // It blocks, and does not throw. `known` is the same pod's last answer, or else Answer().
  std::function<PollResult<Answer>(const PollTarget&, const Answer& known, const std::stop_token&)> ask;
  kube::Backoff backoff;
};

template <typename Answer>
class SidecarPoller {
 public:
  // `on_news` gets the job's key. It runs under the poller's lock.
  SidecarPoller(Question<Answer> question, std::function<void(const std::string&)> on_news)
      : ask_(std::move(question.ask)), on_news_(std::move(on_news)), queue_(question.backoff) {
    for (int i = 0; i < kThreads; ++i) {
      threads_.push_back(start_thread("to poll sidecars", [this](const std::stop_token& stop) {
        while (const std::optional<std::string> key = queue_.take(stop)) poll(*key, stop);
      }));
    }
  }

  // Makes this pod the one that is polled for its job, and returns what is known of it. A new pod, address or
  // list of members is polled at once.
  Answer watch(const Pod& pod, const Pod* other = nullptr) {
    PollTarget target{.sidecar = {pod.sidecar_address, pod.metrics_port},
                      .version = pod.members ? pod.members->version : 0};
    if (other != nullptr) target.other = {other->sidecar_address, other->metrics_port};

    const std::scoped_lock lock(mutex_);
    Watched& watched = watched_[pod.owner_key];
    const bool is_new = watched.pod_uid != pod.uid;
    if (is_new || watched.target.version != target.version ||
        watched.target.sidecar.to_string() != target.sidecar.to_string())
      queue_.add(pod.owner_key);
    watched = {pod.uid, std::move(target), is_new ? Answer() : watched.known};
    return watched.known;
  }

  // Of whichever pod is polled for that job.
  Answer known(const std::string& job_key) {
    const std::scoped_lock lock(mutex_);
    const auto watched = watched_.find(job_key);
    return watched == watched_.end() ? Answer() : watched->second.known;
  }

  void forget(const std::string& job_key) {
    const std::scoped_lock lock(mutex_);
    watched_.erase(job_key);
  }

 private:
  static constexpr int kThreads = 4;

  struct Watched {
    std::string pod_uid;
    PollTarget target;
    Answer known;
  };

  void poll(const std::string& job_key, const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    if (!watched_.contains(job_key)) return queue_.finish(job_key, true);
    const Watched asked = watched_.at(job_key);
    lock.unlock();

    PollResult<Answer> result = ask_(asked.target, asked.known, stop);
    lock.lock();
    const auto watched = watched_.find(job_key);
    if (watched != watched_.end() && watched->second.pod_uid == asked.pod_uid) {
      // The job may have been forgotten and watched again meanwhile.
      const bool is_news = result.is_news || watched->second.known != asked.known;
      watched->second.known = std::move(result.answer);
      if (is_news) on_news_(job_key);
    }
    queue_.finish(job_key, result.pause.has_value(), result.pause ? Clock::now() + *result.pause : kNever);
  }

  const decltype(Question<Answer>::ask) ask_;
  const std::function<void(const std::string&)> on_news_;
  std::mutex mutex_;
  std::map<std::string, Watched> watched_;
  kube::WorkQueue queue_;
  std::vector<std::jthread> threads_;
};

}  // namespace gradkeel::control
