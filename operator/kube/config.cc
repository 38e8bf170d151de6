#include "operator/kube/config.h"

#include <poll.h>
#include <sys/wait.h>

#include <filesystem>
#include <nlohmann/json.hpp>
#include <thread>

#include "common/crypto/crypto.h"
#include "common/error/error.h"
#include "common/os/net.h"
#include "common/os/process.h"
#include "common/text/text.h"
#include "common/yaml/yaml.h"

namespace gradkeel::kube {
namespace {

namespace fs = std::filesystem;

constexpr auto kRereadFilesAfter = 1min;  // tokens and certificates in files are rotated
constexpr auto kPluginTimeout = 1min;

// A cluster, user or context, with the folder that its paths are relative to.
struct Entry {
  Json value;
  fs::path folder;

  std::string text(std::string_view key) const { return text_at(value, {key}); }

  // A kubeconfig gives these inline, or as a file.
  std::string pem(const std::string& key) const {
    if (const std::string data = text(key + "-data"); !data.empty()) {
      if (auto decoded = crypto::base64_decode(data)) return *decoded;
      throw InvalidInput(cat("kubeconfig: ", key, "-data is not base64"));
    }
    return text(key).empty() ? "" : read_file(folder / text(key));
  }

  void refuse(std::initializer_list<std::string_view> keys) const {
    for (const std::string_view key : keys) {
      if (!at(value, {key}).empty()) throw InvalidInput(cat("kubeconfig: gradkeel does not support ", key));
    }
  }
};

Entry find_entry(const std::vector<Entry>& files, const std::string& kind, const std::string& name) {
  for (const Entry& file : files) {
    for (const Json& item : at(file.value, {kind + "s"})) {
      if (text_at(item, {"name"}) == name) return {at(item, {kind}), file.folder};
    }
  }
  throw InvalidInput(cat("kubeconfig: there is no ", kind, " named \"", name, '"'));
}

Json run_plugin(const Entry& user, const Entry& cluster) {
  const Json& plugin = at(user.value, {"exec"});
  const std::string program = text_at(plugin, {"command"});
  Command command{{program.find('/') == std::string::npos ? program : (user.folder / program).string()},
                  current_environment()};
  for (const Json& argument : at(plugin, {"args"})) command.argv.push_back(text_at(argument, {}));
  for (const Json& variable : at(plugin, {"env"}))
    command.environment[text_at(variable, {"name"})] = text_at(variable, {"value"});
  Json request = {{"apiVersion", at(plugin, {"apiVersion"})},
                  {"kind", "ExecCredential"},
                  {"spec", {{"interactive", false}}}};
  if (at(plugin, {"provideClusterInfo"}) == true) request["spec"]["cluster"] = cluster.value;
  command.environment["KUBERNETES_EXEC_INFO"] = to_text(request);

  Pipe pipe;
  const pid_t child = spawn(command, {.output = pipe.write_end.get()});
  pipe.write_end = Fd();
  // The timeout thread ends before the child is reaped, after which its number could be another program's.
  std::jthread timeout_thread([child](const std::stop_token& stop) {
    if (sleep_for(stop, kPluginTimeout)) ::kill(-child, SIGKILL);
  });
  const std::string output = read_all(pipe.read_end.get(), program);
  siginfo_t ended{};
  ::waitid(P_PID, child, &ended, WEXITED | WNOWAIT);
  timeout_thread = {};
  int status = 0;
  ::waitpid(child, &status, 0);
  if (exit_code(status) != 0) throw Error(cat("the credential plugin ", program, ' ', describe_exit(status)));
  // Not parse_json, whose error would quote a credential.
  const Json answer = Json::parse(output, nullptr, false);
  if (!at(answer, {"status"}).is_object())
    throw Error(cat("the credential plugin ", program, " printed no ExecCredential"));
  return answer["status"];
}

Credentials fetch_credentials(const Entry& cluster, const Entry& user) {
  Credentials credentials{user.text("token"),
                          {.ca_pem = cluster.pem("certificate-authority"),
                           .certificate_pem = user.pem("client-certificate"),
                           .key_pem = user.pem("client-key"),
                           .server_name = cluster.text("tls-server-name"),
                           .verify = at(cluster.value, {"insecure-skip-tls-verify"}) != true},
                          WallClock::now() + kRereadFilesAfter};
  if (!user.text("tokenFile").empty())
    credentials.token = trim(read_file(user.folder / user.text("tokenFile")));
  if (at(user.value, {"exec"}).is_null()) return credentials;

  const Json status = run_plugin(user, cluster);
  credentials.token = text_at(status, {"token"});
  if (status.contains("clientCertificateData")) {
    credentials.tls.certificate_pem = text_at(status, {"clientCertificateData"});
    credentials.tls.key_pem = text_at(status, {"clientKeyData"});
  }
  credentials.expires =
      parse_timestamp(text_at(status, {"expirationTimestamp"})).value_or(WallClock::time_point::max());
  return credentials;
}

Config make_config(const Entry& cluster, const Entry& user, const std::string& name_space) {
  const std::string proxy_url = cluster.text("proxy-url");
  user.refuse({"auth-provider", "username", "as", "as-groups"});
  return {cluster.text("server"), name_space.empty() ? "default" : name_space,
          [=] { return fetch_credentials(cluster, user); },
          proxy_url.empty() ? http::proxy_from_environment(cluster.text("server"))
                            : http::parse_proxy(proxy_url, "kubeconfig: proxy-url")};
}

Config from_service_account(const std::string& host) {
  const fs::path folder = "/var/run/secrets/kubernetes.io/serviceaccount";
  const auto port = parse_integer(get_env("KUBERNETES_SERVICE_PORT").value_or("")).value_or(443);
  const std::string server = "https://" + Address{host, static_cast<int>(port)}.to_string();
  return make_config({{{"server", server}, {"certificate-authority", "ca.crt"}}, folder},
                     {{{"tokenFile", "token"}}, folder}, std::string(trim(read_file(folder / "namespace"))));
}

Config from_kubeconfig(const std::vector<std::string>& paths, std::string context_name) {
  std::vector<Entry> files;
  for (const std::string& path : paths) {
    if (paths.size() > 1 && !fs::exists(path)) continue;
    for (const Json& document : parse_yaml(read_file(path), path)) {
      files.push_back({document, fs::absolute(path).parent_path()});
      if (context_name.empty()) context_name = files.back().text("current-context");
    }
  }
  if (context_name.empty()) throw InvalidInput("kubeconfig: no current context is set; give --context");
  const Entry context = find_entry(files, "context", context_name);
  return make_config(find_entry(files, "cluster", context.text("cluster")),
                     context.text("user").empty() ? Entry{} : find_entry(files, "user", context.text("user")),
                     context.text("namespace"));
}

}  // namespace

Config load_config(const std::string& path, const std::string& context) {
  if (!path.empty()) return from_kubeconfig({path}, context);
  if (const auto paths = get_env("KUBECONFIG")) return from_kubeconfig(split(*paths, ':'), context);
  if (const auto host = get_env("KUBERNETES_SERVICE_HOST"); host && context.empty())
    return from_service_account(*host);
  return from_kubeconfig({get_env("HOME").value_or("") + "/.kube/config"}, context);
}

}  // namespace gradkeel::kube
