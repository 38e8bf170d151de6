// gradkeel-operator: reads its flags, serves metrics and probes, and runs the controller while it holds the
// lease.
#include <malloc.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "common/crypto/crypto.h"
#include "common/flags/flags.h"
#include "common/log/log.h"
#include "common/os/net.h"
#include "common/os/process.h"
#include "operator/api/job_defaults.h"
#include "operator/controller/controller.h"
#include "operator/controller/wait.h"
#include "operator/kube/lease.h"

namespace gradkeel {
namespace {

int run_operator(const std::vector<std::string>& arguments) {
  if (arguments.size() == 3 && arguments[0] == "wait")
    return control::wait_for_job(arguments[1], arguments[2]);
  std::string kubeconfig;
  std::string context;
  std::string image;
  std::string sidecar_settings = "{}";
  std::string gpu_allocation = "auto";
  std::string direct_runtime_class;
  std::string job_defaults_text = "{}";
  std::string name_space;
  std::string host_ports = render::kDefaultHostPorts.to_string();
  bool scrape_annotations = false;
  std::vector<std::string> pull_secrets;
  std::string network_policy;
  std::string identity = cat(host_name(), '_', to_hex(crypto::random_bytes(4)));
  std::string host;
  int port = 8080;
  Flags flags("gradkeel-operator", "Turns TrainingJobs into pods. Version " GRADKEEL_VERSION ".");
  flags.text("--kubeconfig", kubeconfig,
             "Default: $KUBECONFIG, the pod's service account, then ~/.kube/config");
  flags.text("--context", context, "The kubeconfig's context (default: its current one)");
  flags.required_text("--sidecar-image", image, "The image of the containers that gradkeel adds to pods");
  flags.text("--sidecar-settings", sidecar_settings, "More fields of those containers, as JSON");
  flags.text("--gpu-allocation", gpu_allocation,
             "How GPUs are handed out: dra, devicePlugin, direct or auto (default)");
  flags.text("--direct-runtime-class", direct_runtime_class, "The runtime class of GPU pods under direct");
  flags.text("--job-defaults", job_defaults_text,
             "Part of a spec, as JSON, which a new job gets where it sets nothing of its own");
  flags.text("--watch-namespace", name_space, "Serve this namespace alone (default: all)");
  flags.text("--host-ports", host_ports,
             cat("The ports of jobs with hostNetwork (default: ", host_ports, ')'));
  flags.toggle("--scrape-annotations", scrape_annotations, "Give jobs' pods prometheus.io/* annotations");
  flags.repeated("--pull-secret", pull_secrets, "A Secret to add to the imagePullSecrets of jobs' pods");
  flags.text(
      "--network-policy", network_policy,
      "Give each job a NetworkPolicy that admits its own pods, and this JSON list of peers to its metrics");
  flags.text(
      "--identity", identity,
      "Its name in the lease. A successor with the same one leads at once, so no two may run together");
  flags.text("--host", host, "The address to serve /metrics, /healthz and /readyz on (default: all)");
  flags.number("--port", port, 0, 65535, "Their port (default: 8080)");
  if (!flags.parse(arguments)) return 0;
  log::configure_from_environment();
  Json sidecar_defaults = Json::parse(sidecar_settings, nullptr, false);
  if (!sidecar_defaults.is_object()) throw InvalidInput("--sidecar-settings must be a JSON object");
  sidecar_defaults["image"] = image;
  const Json job_defaults = Json::parse(job_defaults_text, nullptr, false);
  api::check_job_defaults(job_defaults, "--job-defaults");
  const std::optional<GpuAllocation> allocation = allocation_named(gpu_allocation);
  if (!allocation && gpu_allocation != "auto")
    throw InvalidInput("--gpu-allocation must be dra, devicePlugin, direct or auto, not " + gpu_allocation);

  const std::optional<render::PortRange> ports = render::PortRange::parse(host_ports);
  if (!ports || ports->size() < 3)
    throw InvalidInput("--host-ports must be a range of three or more ports, such as 24000-26999, not " +
                       host_ports);
  const Json metrics_peers =
      flags.given("--network-policy") ? Json::parse(network_policy, nullptr, false) : Json();
  if (flags.given("--network-policy") && !metrics_peers.is_array())
    throw InvalidInput("--network-policy must be a JSON list, as in a NetworkPolicy's from");
  // Not a flag, since the chart may be used with an older operator, which would refuse that.
  const bool same_release = get_env("GRADKEEL_SIDECAR_SAME_RELEASE") == "true";
  const control::Settings settings{.sidecar_defaults = sidecar_defaults,
                                   .allocation = allocation,
                                   .name_space = name_space,
                                   .host_ports = *ports,
                                   .scrape_annotations = scrape_annotations,
                                   .pull_secrets = pull_secrets,
                                   .metrics_peers = metrics_peers,
                                   .sidecar_may_be_older = !same_release,
                                   .job_defaults = job_defaults,
                                   .direct_runtime_class = direct_runtime_class};

  // Each thread's own arena would keep the most that the thread has ever used.
  ::mallopt(M_ARENA_MAX, 2);
  const sigset_t signals = block_signals({SIGTERM, SIGINT});
  kube::Client client(kube::load_config(kubeconfig, context));
  std::atomic<bool> ready = false;
  std::atomic<bool> leading = false;
  kube::WorkQueue queue;
  control::Metrics metrics;
  const auto scrape = [&] {
    return http::Response{200, metrics.scrape(leading, queue.depth()), "text/plain; version=0.0.4"};
  };
  const http::Server server(
      host, port,
      {{"/metrics", scrape},
       {"/healthz", [] { return http::Response{200, "ok\n"}; }},
       {"/readyz", [&] { return ready ? http::Response{200, "ok\n"} : http::Response{503, "not yet\n"}; }}});
  log::info("gradkeel-operator " GRADKEEL_VERSION " for ", client.config().server,
            "; metrics and probes on port ", server.port());

  using State = kube::Lease::State;
  const kube::Lease lease(client, client.config().name_space, "gradkeel-operator", identity);
  std::optional<control::Controller> controller;
  for (const timespec pause{0, 100'000'000}; ::sigtimedwait(&signals, nullptr, &pause) < 0;) {
    const State state = lease.state();
    if (state == State::kLost) {
      log::error("lost the lease, so another operator may be acting; exiting");
      ::_exit(1);  // not even the requests in flight may finish
    }
    if (state == State::kHeld && !controller) {
      log::info("leading");
      leading = true;
      controller.emplace(client, settings, queue, metrics);
    }
    ready = controller ? controller->synced() : state == State::kStandingBy;
  }
  log::info("stopping");
  return 0;
}

}  // namespace
}  // namespace gradkeel

int main(int argc, char** argv) {
  return gradkeel::run_main("gradkeel-operator",
                            [&] { return gradkeel::run_operator({argv + 1, argv + argc}); });
}
