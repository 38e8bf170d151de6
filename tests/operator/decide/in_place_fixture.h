// A job of three pods that restarts in place, in virtual time.
#pragma once

#include "operator/decide/simulated_operator.h"

namespace gradkeel::control {

class InPlace : public testing::Test, public SimulatedOperator {
 protected:
  InPlace() { apply("workers: [{cpuRanks: 2, replicas: 3}]"); }

  void train_for_an_hour(const std::string& patch = "{}") {
    apply(patch);
    run_until_training();
    run_for(1h);
  }

  void run_until_finished() {
    run_until([&] { return status.finished(); });
  }

  void run_until_reason(Reason reason) {
    run_until([&] { return status.reason == reason; });
  }

  Cause cause(const std::string& text, int code = 1) const {
    return {Cause::Kind::kRankFailed, text, code, 0, 0, 1};
  }
};

}  // namespace gradkeel::control
