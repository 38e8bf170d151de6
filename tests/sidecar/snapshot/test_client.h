// A client of the snapshot socket that does what the Python package does. It belongs to one thread of a test.
#pragma once

#include <gmock/gmock.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <cstring>
#include <nlohmann/json.hpp>

#include "common/text/text.h"
#include "sidecar/snapshot/service.h"

namespace gradkeel::snapshot {

struct TestPart {
  std::string save;
  int rank = 0;
  uint64_t bytes = 1000;
  int ranks = 4;

  PartLabel label() const { return {{"model", save, rank}, 7, ranks, bytes, "a note"}; }

  // Different for each part, and at each place in it.
  std::string content() const {
    std::string text(bytes, '\0');
    const uint64_t seed = stable_hash(cat(save, '/', rank));
    for (uint64_t place = 0; place < bytes; place += 8) {
      const uint64_t word = seed + place;
      std::memcpy(&text[place], &word, std::min<uint64_t>(8, bytes - place));
    }
    return text;
  }

  nlohmann::json request(const char* op, const nlohmann::json& more = nlohmann::json::object()) const {
    nlohmann::json fields{{"op", op}, {"name", "model"}, {"save", save}, {"rank", rank}};
    fields.update(more);
    return fields;
  }

  nlohmann::json begin_request(const std::string& keep) const {
    return request("begin",
                   {{"step", 7}, {"ranks", ranks}, {"bytes", bytes}, {"note", "a note"}, {"keep", keep}});
  }
};

class TestClient {
 public:
  using Json = nlohmann::json;

  explicit TestClient(const std::string& path) : socket(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
    sockaddr_un address{.sun_family = AF_UNIX};
    path.copy(address.sun_path, sizeof address.sun_path - 1);
    if (::connect(socket.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) != 0)
      throw_errno("connect");
  }

  Json ask(const Json& request) { return ask_line(request.dump()); }

  Json ask_line(const std::string& line) {
    write_all(socket.get(), line + '\n');
    return read_reply();
  }

  // A byte at a time, so that it takes nothing of the next reply.
  Json read_reply() {
    descriptor = Fd();
    std::string line;
    for (char byte = 0; byte != '\n'; line += byte) {
      iovec into{&byte, 1};
      alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> attachment{};
      msghdr message{.msg_iov = &into,
                     .msg_iovlen = 1,
                     .msg_control = attachment.data(),
                     .msg_controllen = attachment.size()};
      if (::recvmsg(socket.get(), &message, MSG_CMSG_CLOEXEC) != 1) throw Error("the sidecar has hung up");
      if (const cmsghdr* control = CMSG_FIRSTHDR(&message)) {
        EXPECT_EQ(line, "") << "a descriptor comes with the first byte";
        int file = -1;
        std::memcpy(&file, CMSG_DATA(control), sizeof file);
        descriptor = Fd(file);
      }
    }
    return Json::parse(line);
  }

  // Begins the part and writes it. Returns its buffer's number.
  uint64_t write(const TestPart& part, const std::string& keep) {
    const Json reply = succeed(part.begin_request(keep));
    const SharedPages pages(descriptor, reply.at("capacity"));
    part.content().copy(reinterpret_cast<char*>(pages.data()), part.bytes);
    return reply.at("buffer");
  }

  uint64_t save(const TestPart& part, const std::string& keep, int partner = -1) {
    const uint64_t buffer = write(part, keep);
    succeed(part.request("commit", {{"partner", partner}}));
    return buffer;
  }

  // Whether the sidecar has it whole, and with the right bytes.
  bool has(const TestPart& part) {
    const Json reply = ask(part.request("open"));
    if (reply.contains("error")) return false;
    const SharedPages pages(descriptor, reply.at("capacity"));
    return std::string_view(reinterpret_cast<const char*>(pages.data()), part.bytes) == part.content();
  }

  // "done", or "failed: WHY".
  std::string copy_of(const TestPart& part, double seconds = 120) {
    const Json reply = succeed(part.request("wait", {{"seconds", seconds}}));
    const std::string state = reply.at("copy");
    return state == "failed" ? "failed: " + reply.at("why").get<std::string>() : state;
  }

  // "SAVE/RANK ROLE" for each whole part, in order, with " of PARTNER" if it has one.
  std::string parts() {
    const Json reply = succeed({{"op", "list"}});
    std::vector<std::string> lines;
    for (const Json& part : reply.at("parts")) {
      const int partner = part.at("partner");
      lines.push_back(cat(part.at("save").get<std::string>(), '/', part.at("rank").get<int>(), ' ',
                          part.at("role").get<std::string>(), partner < 0 ? "" : cat(" of ", partner)));
    }
    std::ranges::sort(lines);
    return join(lines, ", ");
  }

  uint64_t held() { return succeed({{"op", "room"}, {"name", "model"}}).at("held"); }

  Json succeed(const Json& request) {
    Json reply = ask(request);
    if (reply.contains("error")) throw Error(reply.at("error").get<std::string>());
    return reply;
  }

  Fd socket;
  Fd descriptor;  // of the latest reply
};

}  // namespace gradkeel::snapshot
