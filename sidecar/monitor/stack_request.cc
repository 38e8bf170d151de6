// The Monitor's answer to `gradkeel stacks`: it asks every worker for its ranks' stacks, and merges them.
#include "sidecar/monitor/monitor.h"

namespace gradkeel {
namespace {

constexpr auto kTimeForReports = 1s;

}  // namespace

void Monitor::ask_for_all_stacks() {
  if (!stack_request_) stack_request_.emplace();
}

void Monitor::advance_stack_request() {
  const auto has_stacks = [this](int worker) {
    const Report* report = analyzer_.of_worker(worker);
    return report != nullptr && !report->stacks.empty();
  };
  std::set<int> others = analyzer_.running_workers();
  others.erase(config_.worker);
  StackRequest& request = *stack_request_;
  if (!request.asked) {
    // A report that was already on its way may hold the stacks of an earlier request.
    request = {now_, std::ranges::any_of(others, has_stacks) ? now_ + kTimeForReports + slack_ : now_};
    ++stack_queries_;
    must_publish_ = true;
    gather_stacks();
  }
  std::erase_if(others,
                [&](int worker) { return has_answered(worker, *request.asked) && has_stacks(worker); });
  const bool is_complete = others.empty() && !stacks_.stacks().empty() && now_ >= request.earliest_answer;
  if (!is_complete && now_ - *request.asked < StackCollector::kTimeout + kTimeForReports + slack_) return;
  analyzer_.take(config_.worker, own_report());
  actions_.all_stacks = describe_stacks(analyzer_.all_stacks(others));
  stack_request_.reset();
}

}  // namespace gradkeel
