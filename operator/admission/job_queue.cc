#include "operator/admission/job_queue.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace gradkeel::control {
namespace {

using AdmissionState = Admission::State;

constexpr Seconds kPlacingTime{10};  // within which a scheduler has tried a new pod
constexpr Seconds kLongestSurplusWait{90};
constexpr std::chrono::hours kGivingWayTime{1};
constexpr int kFrontOfLine = 8;

// As the API server does for a pod. A job whose class has been deleted keeps the priority that it had.
void resolve_priority(const std::vector<PriorityClass>& classes, QueuedJob& job) {
  const std::string& name = job.request->priority_class;
  const PriorityClass* found = nullptr;
  for (const PriorityClass& each : classes) {
    if (name.empty() ? each.is_default && (found == nullptr || each.value < found->value) : each.name == name)
      found = &each;
  }
  job.lacks_class = found == nullptr && !name.empty();
  if (!job.lacks_class) job.priority = found == nullptr ? 0 : found->value;
  job.may_preempt =
      (found == nullptr ? !job.lacks_class : found->may_preempt) && !job.gives_way && job.request->is_ordered;
}

bool concerns_pods(const Admission& admission) {
  return admission.state == AdmissionState::kAdmitted || admission.state == AdmissionState::kPreempted ||
         std::ranges::any_of(admission.entries,
                             [](const auto& each) { return each.second.for_autoscaler > 0; });
}

bool differ_in_more_than_words(Admission one, const Admission& other) {
  one.message = other.message;
  one.position = other.position;
  return one != other;
}

bool have_same_entries(const GpuRequest& one, const GpuRequest& other) {
  return std::ranges::equal(one.groups, other.groups, {}, &PodGroup::entry, &PodGroup::entry);
}

bool has_lost_pod(const std::vector<PlacedPod>& before, const std::vector<PlacedPod>& now) {
  std::set<std::string_view> names;
  for (const PlacedPod& pod : now) names.insert(pod.name);
  return std::ranges::any_of(before, [&](const PlacedPod& pod) { return !names.contains(pod.name); });
}

}  // namespace

PriorityClass summarize_priority_class(const Json& object) {
  return {text_at(object, {"metadata", "name"}), static_cast<int>(integer_at(object, {"value"})),
          at(object, {"preemptionPolicy"}) != "Never", at(object, {"globalDefault"}) == true};
}

void JobQueue::expect(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  expected_.insert(key);
}

void JobQueue::note_arrival(const std::string& key, const std::string& uid, int64_t version) {
  const std::scoped_lock lock(mutex_);
  if (Arrival& known = arrivals_[key]; known.uid != uid) known = {uid, version};
  unseen_.insert(key);
}

void JobQueue::note_seen(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  if (expected_.erase(key) > 0 && expected_.empty()) on_change_();
  if (unseen_.erase(key) > 0 && waits_for_unseen_) on_change_();
}

std::optional<int64_t> JobQueue::arrival_of(const std::string& key) const {
  const std::scoped_lock lock(mutex_);
  const auto found = arrivals_.find(key);
  return found == arrivals_.end() ? std::nullopt : std::optional(found->second.version);
}

std::shared_ptr<const GpuRequest> JobQueue::known_request(const std::string& key,
                                                          const std::string& source) const {
  const std::scoped_lock lock(mutex_);
  const auto found = entries_.find(key);
  return found == entries_.end() || found->second.source != source ? nullptr : found->second.job.request;
}

std::optional<Admission> JobQueue::update(JobReport report) {
  QueuedJob& job = report.job;
  const std::scoped_lock lock(mutex_);
  Entry& entry = entries_[job.holder.key];
  const QueuedJob& before = entry.job;
  bool is_changed = true;
  if (before.holder != job.holder || !have_same_entries(*before.request, *job.request)) {
    entry = {};
    job.last.admission.state = job.may_make_pods ? AdmissionState::kAdmitted : AdmissionState::kWaiting;
  } else {
    const AdmissionState state = before.last.admission.state;
    const bool asks_anew = before.request != job.request && *before.request != *job.request;
    const bool has_let_go =
        state == AdmissionState::kPreempted || (state == AdmissionState::kAdmitted && before.may_make_pods);
    if (!job.may_make_pods && (asks_anew || has_let_go)) {
      entry.is_planned = false;
      entry.unplaced_since.reset();
    } else {
      job.last = before.last;
    }
    job.priority = before.priority;
    if (entry.is_refused && !report.is_refused) entry.unplaced_since.reset();
    entry.awaits_plan = entry.awaits_plan || asks_anew || has_lost_pod(before.placed, job.placed) ||
                        (state != AdmissionState::kAdmitted && before.placed != job.placed);
    is_changed = !entry.is_planned || entry.awaits_plan || entry.is_refused != report.is_refused ||
                 std::tie(before.placed, before.may_make_pods, before.keeps_pods, before.refused_time) !=
                     std::tie(job.placed, job.may_make_pods, job.keeps_pods, job.refused_time);
  }
  static_cast<JobReport&>(entry) = std::move(report);
  entry.is_listed = false;
  if (is_changed) on_change_();
  if (!entry.is_planned) return std::nullopt;
  Admission admission = entry.job.last.admission;
  admission.delays_pods = admission.delays_pods || entry.awaits_plan;
  return admission;
}

void JobQueue::remove(const std::string& key) {
  const std::scoped_lock lock(mutex_);
  if (entries_.erase(key) + expected_.erase(key) > 0) on_change_();
  if (unseen_.erase(key) > 0 && waits_for_unseen_) on_change_();
  arrivals_.erase(key);
}

std::vector<std::string> JobQueue::replan(const Cluster& cluster, const std::vector<PriorityClass>& classes,
                                          const std::function<std::vector<GpuUse>()>& uses, Time now) {
  const std::scoped_lock lock(mutex_);
  depends_on_time_ = waits_for_unseen_ = false;
  if (!expected_.empty() || entries_.empty()) return {};
  int64_t first_unseen = INT64_MAX;
  for (const std::string& key : unseen_) first_unseen = std::min(first_unseen, arrivals_.at(key).version);
  const auto is_left_out = [&](const Entry& entry) {
    return !entry.is_planned && !entry.job.may_make_pods && entry.job.sequence > first_unseen;
  };
  std::vector<const QueuedJob*> jobs;
  for (auto& [key, entry] : entries_) {
    if (is_left_out(entry)) {
      waits_for_unseen_ = true;
      continue;
    }
    entry.job.gives_way = entry.job.refused_time && now < *entry.job.refused_time + kGivingWayTime;
    resolve_priority(classes, entry.job);
    const Seconds unplaced_for = now - entry.unplaced_since.value_or(now);
    entry.job.is_being_placed = !entry.is_refused && unplaced_for < kPlacingTime;
    entry.job.surplus_is_stuck = unplaced_for > kLongestSurplusWait;
    jobs.push_back(&entry.job);
  }
  std::vector<JobPlan> plans = plan(cluster, uses(), jobs);

  std::vector<std::string> due;
  for (auto next = plans.begin(); auto& [key, entry] : entries_) {
    if (is_left_out(entry)) continue;
    const Admission before = std::exchange(entry.job.last, std::move(*next++)).admission;
    const Admission& after = entry.job.last.admission;
    const bool is_first = !std::exchange(entry.is_planned, true);
    const bool was_awaited = std::exchange(entry.awaits_plan, false) || is_first;
    const bool has_unplaced =
        entry.job.last.nodes.size() + after.surrendered.size() > entry.job.placed.size();
    entry.unplaced_since = has_unplaced ? std::optional(entry.unplaced_since.value_or(now)) : std::nullopt;
    depends_on_time_ = depends_on_time_ || has_unplaced || after.position > 0;
    if ((concerns_pods(before) || concerns_pods(after)) &&
        (was_awaited || differ_in_more_than_words(before, after))) {
      due.push_back(key);
    } else if (was_awaited || before != after) {
      list_outdated(entry, is_first || (after.position > 0 && after.position <= kFrontOfLine));
    }
  }
  return due;
}

void JobQueue::list_outdated(Entry& entry, bool is_prompt) {
  const std::string& key = entry.job.holder.key;
  const bool was_listed = std::exchange(entry.is_listed, true);
  if (is_prompt ? !was_listed || std::ranges::count(prompt_, key) == 0 : !was_listed)
    (is_prompt ? prompt_ : outdated_).push_back(key);
}

std::vector<std::string> JobQueue::take_outdated(size_t prompt, size_t others) {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> keys;
  for (auto [list, most] : {std::pair(&prompt_, prompt), std::pair(&outdated_, others)}) {
    for (; most > 0 && !list->empty(); list->pop_front()) {
      const auto found = entries_.find(list->front());
      if (found == entries_.end() || !std::exchange(found->second.is_listed, false)) continue;
      keys.push_back(list->front());
      --most;
    }
  }
  return keys;
}

bool JobQueue::has_outdated() const {
  const std::scoped_lock lock(mutex_);
  return !prompt_.empty() || !outdated_.empty();
}

void JobQueue::outdate_waiting_jobs() {
  const std::scoped_lock lock(mutex_);
  for (auto& [key, entry] : entries_) {
    if (!entry.job.may_make_pods) list_outdated(entry, false);
  }
}

bool JobQueue::depends_on_time() const {
  const std::scoped_lock lock(mutex_);
  return depends_on_time_;
}

}  // namespace gradkeel::control
