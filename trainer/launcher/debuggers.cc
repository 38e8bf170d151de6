#include "trainer/launcher/debuggers.h"

#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "common/text/text.h"

namespace gradkeel {
namespace {

constexpr auto kTimeForOneStep = 500ms;
constexpr size_t kLongestDebuggerName = 40;

bool is_input_null_device() {
  struct stat input{};
  struct stat null_device{};
  return ::fstat(STDIN_FILENO, &input) == 0 && ::stat("/dev/null", &null_device) == 0 &&
         S_ISCHR(input.st_mode) && input.st_rdev == null_device.st_rdev;
}

void terminate_peer(const Channel& channel) {
  ucred peer{};
  socklen_t size = sizeof peer;
  if (::getsockopt(channel.fd(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.pid > 0)
    ::kill(peer.pid, SIGTERM);
}

}  // namespace

Debuggers::~Debuggers() { take_input_back(); }

void Debuggers::listen(const std::string& socket_path) {
  listeners_.push_back(listen_unix(socket_path + ".debugger", SOCK_SEQPACKET | SOCK_NONBLOCK));
}

void Debuggers::add_descriptors(std::vector<int>& fds) const {
  for (const Fd& listener : listeners_) fds.push_back(listener.get());
  for (const Client& client : clients_) fds.push_back(client.channel.fd());
}

bool Debuggers::any() const {
  return kept_until_ != kNever ||
         std::ranges::any_of(clients_, [](const Client& each) { return each.state != Client::State::kNew; });
}

void Debuggers::set_job_debugging(bool is_debugging) {
  debugged_until_ = is_debugging ? kNever : Clock::now();
}

void Debuggers::serve() {
  for (const Fd& listener : listeners_) {
    while (Fd socket{::accept4(listener.get(), nullptr, nullptr, SOCK_CLOEXEC)})
      clients_.push_back({Channel(std::move(socket))});
  }
  clients_.remove_if([this](Client& client) {
    if (receive(client)) return false;
    if (client.state == Client::State::kHasInput) {
      take_input_back();
      kept_until_ = Clock::now() + kTimeForOneStep;
    }
    return true;
  });
  if (Clock::now() >= kept_until_) kept_until_ = kNever;
  if (!is_stopping_) return pass_input_on();
  for (Client& client : clients_) {
    if (client.state != Client::State::kNew && !std::exchange(client.was_stopped, true))
      terminate_peer(client.channel);
  }
}

// False once the client has gone.
bool Debuggers::receive(Client& client) {
  if (!wait_ready(client.channel.fd(), POLLIN, Clock::now())) return true;
  const std::optional<Message> message = client.channel.receive();
  if (!message || client.state != Client::State::kNew) return false;
  const std::string& request = message->body;
  client.name = request.substr(request.find(' ') + 1, kLongestDebuggerName);
  if (request.starts_with("prompt ")) {
    client.state = Client::State::kWaiting;
  } else if (request.starts_with("pause ")) {
    client.state = Client::State::kPausing;
  } else if (request == "since") {
    client.channel.send(MessageType::kDebugging, time_since_debugging(), -1, false);
  }
  return client.state != Client::State::kNew;
}

std::string Debuggers::time_since_debugging() const {
  if (any() || debugged_until_ == kNever) return "0";
  return debugged_until_ == Deadline() ? "" : cat((Clock::now() - debugged_until_) / 1ms);
}

void Debuggers::pass_input_on() {
  if (std::ranges::count(clients_, Client::State::kHasInput, &Client::state) > 0) return;
  const auto next = std::ranges::find_if(clients_, [this](const Client& each) {
    return each.state == Client::State::kWaiting && (kept_until_ == kNever || each.name == last_holder_);
  });
  if (next == clients_.end()) return;
  if (std::exchange(kept_until_, kNever) == kNever) announce(*next);
  last_holder_ = next->name;
  next->state = Client::State::kHasInput;
  if (termios modes{}; ::tcgetattr(STDIN_FILENO, &modes) == 0) modes_ = modes;
  output_.expect_prompt(true);
  next->channel.send(MessageType::kDebugging, "", STDIN_FILENO, false);
}

void Debuggers::announce(const Client& client) {
  if (!is_input_null_device())
    return output_.report(client.name + " is in the debugger, and no timeout runs until it goes on");
  output_.report(cat("warning: ", client.name,
                     " has reached a breakpoint, but has no input to read commands from; ",
                     is_on_cluster_ ? "give the trainer stdin: true and tty: true, and use kubectl attach -it"
                                    : "start gradkeel run from a terminal"));
}

// readline turns the terminal's echo off, and a rank that is killed does not turn it on again.
void Debuggers::take_input_back() {
  output_.expect_prompt(false);
  const std::optional<termios> before = std::exchange(modes_, std::nullopt);
  if (termios now{}; before && ::tcgetattr(STDIN_FILENO, &now) == 0 && now.c_lflag != before->c_lflag)
    ::tcsetattr(STDIN_FILENO, TCSANOW, &*before);
}

}  // namespace gradkeel
