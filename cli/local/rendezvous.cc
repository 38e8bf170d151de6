#include "cli/local/rendezvous.h"

#include <array>
#include <iostream>
#include <thread>

#include "cli/local/shared_secret.h"
#include "common/crypto/crypto.h"
#include "common/text/printable.h"
#include "common/text/text.h"
#include "sidecar/peer/transport.h"

namespace gradkeel::cli {
namespace {

// Workers that are alive come back once their ranks have stopped, and one that has finished never does.
constexpr auto kRejoinTimeout = 30s;
constexpr auto kArrivalPoll = 5ms;
constexpr std::string_view kMasterHost = "master";  // each worker has its own name for that machine

void send_text(Transport& transport, int worker, std::string_view text, Deadline deadline) {
  transport.send(worker, {}, std::array{as_bytes(text)}, deadline);
}

// The number that each other worker sends first, by worker.
std::map<int, int> receive_numbers(Transport& transport, int workers, Deadline deadline) {
  std::map<int, int> numbers;
  for (; std::ssize(numbers) < workers - 1; std::this_thread::sleep_for(kArrivalPoll)) {
    std::vector<std::string> absent;
    for (int worker = 1; worker < workers; ++worker) {
      while (const std::optional<Payload> payload = transport.receive(worker, {}, Clock::now())) {
        if (!numbers.emplace(worker, parse_integer(payload->text()).value_or(0)).second)
          throw InvalidInput(
              cat("two machines were started as --worker ", worker, "; give each its own number"));
      }
      if (!numbers.contains(worker)) absent.push_back(cat(worker));
    }
    if (!absent.empty() && Clock::now() >= deadline)
      throw Error(
          cat(absent.size() == 1 ? "worker " : "workers ", join(absent, ", "), " did not arrive in time"));
  }
  return numbers;
}

// The answer is "JOB_ID MASTER_PORT SIDECAR_0 SIDECAR_1 ...".
std::string gather_endpoints(Transport& transport, int workers, int master_port, int own_port,
                             Deadline deadline) {
  std::string answer =
      cat(to_hex(crypto::random_bytes(16)), ' ', master_port, ' ', kMasterHost, ':', own_port);
  for (const auto& [worker, port] : receive_numbers(transport, workers, deadline)) {
    std::string host = transport.host_of(worker);
    if (host.starts_with("127.") || host == "::1") host = kMasterHost;
    answer += ' ' + Address{host, port}.to_string();
  }
  for (int worker = 1; worker < workers; ++worker) send_text(transport, worker, answer, deadline);
  return answer;
}

std::string ask_worker_0(Transport& transport, int own_number, Deadline deadline) {
  try {
    transport.connect(0, deadline);
  } catch (const Refused& refusal) {
    if (refusal.result == handshake::Result::kOtherLinks)
      throw InvalidInput(cat("cannot work with worker 0: ", refusal.what(), "; give every worker the same"));
    const bool secret = refusal.result == handshake::Result::kWrongSecret;
    throw InvalidInput(
        cat(refusal.what(), "; ",
            secret ? secret_remedy() : "give every worker the same job file and placement flags"));
  }
  send_text(transport, 0, cat(own_number), deadline);
  // Worker 0 knows who is missing, and says so when its own time is up.
  const std::optional<Payload> answer = transport.receive(0, {}, deadline + kRejoinTimeout);
  if (!answer) throw Error("worker 0 has been reached, but does not answer");
  return std::string(answer->text());
}

Fd listen_for_workers(const Address& rendezvous) try {
  return listen_tcp({any_host(), rendezvous.port});
} catch (const Error& error) {
  throw Error(cat(error.what(), "; give every worker --master HOST:PORT with a free port"));
}

// Two machines that both take themselves for worker 0 never hear of each other. This is the only sign of it,
// and no proof: the address may be forwarded here.
void warn_unless_here(const std::string& master) try { listen_tcp({master}); } catch (const Error&) {
  std::cerr << cat("gradkeel: warning: this is --worker 0, but --master ", printable(master),
                   " does not seem to be this machine; unless it leads here, no worker will arrive\n");
}

// The answer is "RANKS NEXT_PORT".
std::string gather_rank_counts(Transport& transport, int workers, int own_ranks, int next_port,
                               Deadline deadline) {
  std::vector<int> counts{own_ranks};
  for (const auto& [worker, count] : receive_numbers(transport, workers, deadline)) counts.push_back(count);
  std::string answer = cat(RankMap(counts).to_string(), ' ', next_port);
  for (int worker = 1; worker < workers; ++worker) send_text(transport, worker, answer, deadline);
  return answer;
}

}  // namespace

Endpoints local_endpoints(const LocalJob& job) {
  Endpoints endpoints{.job_id = to_hex(crypto::random_bytes(16)),
                      .secret = crypto::new_secret(),
                      .master_reservation = reserve_port()};
  endpoints.master = {kLoopback, local_address(endpoints.master_reservation.get()).port};
  for (int worker = 0; worker < job.config.ranks.workers(); ++worker) {
    endpoints.listeners[worker] = listen_tcp({kLoopback});
    endpoints.sidecars.push_back(local_address(endpoints.listeners[worker].get()));
  }
  return endpoints;
}

Endpoints exchange_endpoints(const LocalJob& job, int worker, const Address& rendezvous, int attempt,
                             bool follows_exit_program) {
  Endpoints endpoints{.secret = shared_secret()};
  Fd listener;
  if (worker == 0) {
    listener = listen_for_workers(rendezvous);
    if (attempt == 0) warn_unless_here(rendezvous.host);
    endpoints.master_reservation = reserve_port();
  }
  endpoints.listeners[worker] = listen_tcp({any_host()});
  const int own_port = local_address(endpoints.listeners[worker].get()).port;

  std::cerr << cat("gradkeel: waiting for all ", job.config.ranks.workers(), " workers to meet at ",
                   printable(rendezvous.to_string()), '\n');
  AttemptFailure failure;
  const auto on_mismatch = [&](int other, const std::string& host, const Refused&) {
    failure.set(cat("worker ", other, " on ", host,
                    " has a job file or placement flags that differ from worker 0's"));
    return true;
  };
  Transport transport({cat("meeting of ", job.config.job_name), attempt, endpoints.secret, job.config.ranks,
                       worker, [&](int) { return rendezvous; },
                       job.spec_text + placement::to_word(job.config.placement), job.config.links},
                      std::move(listener), failure, {.on_mismatch = on_mismatch});
  const Milliseconds timeout = job.config.start_timeout;
  const Deadline deadline =
      Clock::now() + (attempt == 0 || follows_exit_program
                          ? timeout
                          : std::min(timeout, Milliseconds(job.config.grace + kRejoinTimeout)));
  std::vector<std::string> words;
  try {
    words = split(worker == 0 ? gather_endpoints(transport, job.config.ranks.workers(),
                                                 local_address(endpoints.master_reservation.get()).port,
                                                 own_port, deadline)
                              : ask_worker_0(transport, own_port, deadline),
                  ' ');
  } catch (const Error& error) {
    failure.set(error.what());  // tells those that have come
    throw;
  }
  endpoints.job_id = words.at(0);
  endpoints.master = {rendezvous.host, static_cast<int>(parse_integer(words.at(1)).value_or(0))};
  for (const std::string& word : std::span(words).subspan(2)) {
    Address& sidecar = endpoints.sidecars.emplace_back(Address::parse(word));
    if (sidecar.host == kMasterHost) sidecar.host = rendezvous.host;
  }
  return endpoints;
}

RankCounts exchange_rank_counts(int workers, int worker, int own_ranks, const Address& rendezvous,
                                const WorkerConfig& config) {
  RankCounts gathered{.reservation = worker == 0 ? reserve_port() : Fd()};
  std::cerr << cat("gradkeel: counting the ranks of ", workers, " workers at ",
                   printable(rendezvous.to_string()),
                   ", one for each of Slurm's tasks; SLURM_STEP_NUM_TASKS=1 runs this one alone\n");
  AttemptFailure failure;
  Transport transport({"roll call", 0, shared_secret(), RankMap(std::vector(workers, 1)), worker,
                       [&](int) { return rendezvous; }, "", config.links},
                      worker == 0 ? listen_for_workers(rendezvous) : Fd(), failure);
  const Deadline deadline = Clock::now() + config.start_timeout;
  const std::vector<std::string> words =
      split(worker == 0 ? gather_rank_counts(transport, workers, own_ranks,
                                             local_address(gathered.reservation.get()).port, deadline)
                        : ask_worker_0(transport, own_ranks, deadline),
            ' ');
  gathered.ranks = RankMap::parse(words.at(0));
  gathered.rendezvous = {rendezvous.host, static_cast<int>(parse_integer(words.at(1)).value_or(0))};
  return gathered;
}

}  // namespace gradkeel::cli
