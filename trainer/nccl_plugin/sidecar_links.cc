#include "trainer/nccl_plugin/sidecar_links.h"

#include <fcntl.h>
#include <sys/mman.h>

#include <thread>

#include "common/cuda/context.h"
#include "common/os/process.h"
#include "common/os/thread.h"
#include "common/text/text.h"
#include "trainer/nccl_plugin/python_stack.h"

namespace gradkeel::profiler {
namespace {

// Empty if CUDA does not say.
std::string current_gpu() try { return cuda::current_uuid(); } catch (const Error&) {
  return "";
}

void answer_stack_requests(const Channel& channel) {
  ::pthread_setname_np(::pthread_self(), "gradkeel-stack");
  while (const std::optional<Message> message = channel.receive()) {
    if (message->type == MessageType::kStackRequest)
      channel.send(MessageType::kStackReply, message->body + python_stack());
  }
}

// The program's signals must go to the program's threads.
// Without the thread the calls are still watched, and only the stack is missing from a report.
void start_without_signals(const Channel& channel) try {
  sigset_t all{};
  sigset_t before{};
  ::sigfillset(&all);
  ::pthread_sigmask(SIG_SETMASK, &all, &before);
  const std::shared_ptr<void> restore(nullptr,
                                      [&](void*) { ::pthread_sigmask(SIG_SETMASK, &before, nullptr); });
  start_thread("to give the stack", [&channel] { answer_stack_requests(channel); }).detach();
} catch (const ThreadError&) {  // NOLINT(bugprone-empty-catch)
}

}  // namespace

NcclCallLog* SidecarLinks::log_of_this_rank() try {
  const std::optional<std::string> socket_path = get_env(kSocketVariable);
  if (!socket_path) return nullptr;
  const std::optional<std::string> rank = get_env("RANK");
  const std::string gpu = current_gpu();
  const std::scoped_lock lock(mutex_);
  auto link = links_.find(rank.value_or(gpu));
  if (link == links_.end()) {
    const Fd file = sealed_file(sizeof(NcclCallLog));
    auto log = std::make_unique<SharedPages>(file, sizeof(NcclCallLog));
    ::madvise(log->data(), sizeof(NcclCallLog), MADV_DONTDUMP);

    Hello hello{.rank = static_cast<int32_t>(parse_integer(rank.value_or("")).value_or(kNoRank)),
                .role = Role::kNcclPlugin};
    gpu.copy(hello.gpu.data(), hello.gpu.size() - 1);
    Channel channel = Channel::connect(*socket_path);
    const Fd status_file(::open("/proc/self/status", O_RDONLY | O_CLOEXEC));
    channel.send(MessageType::kHello, bytes_of(hello), status_file.get(), false);
    channel.send(MessageType::kCallLog, "", file.get(), false);
    link = links_.emplace(rank.value_or(gpu), Link{std::move(channel), std::move(log)}).first;
    start_without_signals(link->second.channel);
  }
  return reinterpret_cast<NcclCallLog*>(link->second.log->data());
} catch (const std::exception&) {
  return nullptr;
}

void SidecarLinks::close_in_child() {
  std::construct_at(&mutex_);  // another thread of the parent may have held it
  links_.clear();
}

}  // namespace gradkeel::profiler
