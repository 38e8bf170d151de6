// What is left to do of one step: work, sends and receives, in order. It runs until it would have to wait.
//
// So one thread can keep many steps under way. Only that thread uses it. Destroying a schedule withdraws its
// receives, after which none of their memory is written.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "sidecar/backend/exchange.h"

namespace gradkeel::cpu {

class Schedule {
 public:
  // Without `use`, the message ends up in the parts. With it, the message is used where it has arrived, which
  // saves a copy: in the one part, if there is one and it was posted in time, or else in a buffer of its own.
  struct Incoming {
    int pod = 0;
    size_t bytes = 0;
    Parts parts;
    std::function<void(std::byte* message)> use;
  };

  // Its work comes first. The receives are then posted, and the messages sent.
  struct Stage {
    std::function<void()> work;
    std::vector<PodMessage> sent;
    std::vector<Incoming> received;
  };

  // These append, and may be called only before advance().
  Stage& add_stage() { return stages_.emplace_back(); }
  void add_work(std::function<void()> work) { add_stage().work = std::move(work); }
  void add_copies(Rounds rounds);

  // True once all is done. Otherwise `wake` will be called, on any thread, when can_advance() may be true.
  bool advance(Exchange& exchange, const std::function<void()>& wake);
  bool can_advance() const;

 private:
  void begin(const Stage& stage, Exchange& exchange, const std::function<void()>& wake);
  void finish(const Stage& stage);

  std::vector<Stage> stages_;
  size_t current_ = 0;
  std::vector<std::unique_ptr<Receive>> posted_;  // of the current stage, once it has begun
};

}  // namespace gradkeel::cpu
