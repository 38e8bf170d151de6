// The threads on which an HTTP server answers requests.
//
// The server's listening thread calls it. Two threads start with it and stay. More come and go with the load,
// and if one of those cannot start, the request waits for another.
#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace gradkeel::http {

class RequestThreads {
 public:
  // Throws ThreadError.
  RequestThreads();

  // False if too many are waiting.
  bool add(std::function<void()> request);

  // Answers those that are waiting, and ends the threads.
  void finish() { threads_.clear(); }

 private:
  struct Thread {
    bool has_ended = false;  // under the lock
    std::jthread thread;
  };

  void start(bool stays);
  void serve(const std::stop_token& stop, bool stays, bool& has_ended);

  std::mutex mutex_;
  std::condition_variable_any added_;
  std::deque<std::function<void()>> requests_;
  size_t idle_ = 0;
  std::list<Thread> threads_;
};

}  // namespace gradkeel::http
