// A TlsStream keeps the promises of a ByteStream, over a real socket.
#include "sidecar/peer/tls_stream.h"

#include <poll.h>

#include <array>
#include <cstring>
#include <future>

#include "common/error/error.h"
#include "support/errors.h"
#include "support/eventually.h"

namespace gradkeel {
namespace {

using crypto::TlsSession;

// Bytes that are different at each place, so that one which is lost or repeated shows.
std::string numbered_bytes(size_t size) {
  std::string bytes(size, '\0');
  for (size_t place = 0; place < size; place += sizeof place)
    std::memcpy(&bytes[place], &place, std::min(sizeof place, size - place));
  return bytes;
}

// In parts of odd sizes, one of them empty.
void write_in_parts(ByteStream& stream, std::string_view bytes) {
  for (Bytes left = as_bytes(bytes); !left.empty() && stream.wait_writable(kNever);) {
    const size_t head = std::min<size_t>(left.size(), 33);
    left = left.subspan(stream.write_some(std::array{left.first(head), Bytes(), left.subspan(head)}));
  }
}

bool polls_readable(const ByteStream& stream, Milliseconds timeout = 120s) {
  return wait_ready(stream.poll_fd(), POLLIN, Clock::now() + timeout);
}

// As a thread that reads many streams does: never without a word from poll().
std::string read_by_polling(ByteStream& stream, size_t size, size_t most_at_once = SIZE_MAX) {
  std::string bytes(size, '\0');
  const std::span<std::byte> into = std::as_writable_bytes(std::span(bytes));
  size_t done = 0;
  while (done < size && polls_readable(stream))
    done += stream.read_some(into.subspan(done, std::min(size - done, most_at_once)));
  bytes.resize(done);
  return bytes;
}

struct TlsEnds {
  explicit TlsEnds(char servers_key = 'k', uint64_t records_per_key = TlsSession::kRecordsPerKey) {
    const Fd listener = listen_tcp({kLoopback});
    client.emplace(std::make_unique<SocketStream>(connect_tcp(local_address(listener.get()), kNever)),
                   TlsSession::Role::kClient, std::string(32, 'k'), records_per_key);
    wait_ready(listener.get(), POLLIN, kNever);
    server.emplace(std::make_unique<SocketStream>(accept_tcp(listener.get())), TlsSession::Role::kServer,
                   std::string(32, servers_key), records_per_key);
  }

  void finish_client() {
    while (!client->shake_hands()) server->shake_hands();
  }
  void finish_server() {
    while (!server->shake_hands()) server->wait_readable(kNever);
  }
  void shake_hands() {
    finish_client();
    finish_server();
  }

  std::optional<TlsStream> client;
  std::optional<TlsStream> server;
};

TEST(TlsStream, BothEndsReadAndWriteAtOnceWhileTheKeysChange) {
  TlsEnds ends('k', 3);
  ends.shake_hands();
  const std::string bytes = numbered_bytes((size_t{12} << 20) + 5);
  const std::jthread client_writer([&] { write_in_parts(*ends.client, bytes); });
  const std::jthread server_writer([&] { write_in_parts(*ends.server, bytes); });
  auto at_server =
      std::async(std::launch::async, [&] { return read_by_polling(*ends.server, bytes.size(), 9999); });
  EXPECT_TRUE(read_by_polling(*ends.client, bytes.size()) == bytes);
  EXPECT_TRUE(at_server.get() == bytes);
}

TEST(TlsSession, ChangesItsKeyAfterSoManyRecords) {
  TlsSession client(TlsSession::Role::kClient, std::string(32, 'k'), 3);
  TlsSession server(TlsSession::Role::kServer, std::string(32, 'k'));
  std::string wire;
  for (TlsSession* session : {&client, &server, &client, &server}) {
    Bytes incoming = as_bytes(wire);
    session->shake_hands(incoming);
    session->take_outgoing(wire);
  }
  std::vector<size_t> sizes;
  for (int record = 0; record < 7; ++record) {
    client.encrypt(as_bytes("x"));
    client.take_outgoing(wire);
    sizes.push_back(wire.size());
    Bytes incoming = as_bytes(wire);
    std::array<std::byte, 2> plain{};
    EXPECT_EQ(server.decrypt(incoming, plain), 1);
  }
  // A record adds 22 bytes to what it holds, and TLS's KeyUpdate message has 5.
  EXPECT_THAT(sizes, testing::ElementsAre(23, 23, 23, 23 + 27, 23, 23, 23 + 27));
}

TEST(TlsStream, PollReportsWhatIsLeftToReadAndNoMore) {
  TlsEnds ends;
  ends.finish_client();
  // These reach the server together with the end of the handshake.
  for (const char* record : {"first", "second"}) write_in_parts(*ends.client, record);
  ends.finish_server();
  EXPECT_EQ(read_by_polling(*ends.server, 11, 1), "firstsecond");
  EXPECT_FALSE(polls_readable(*ends.server, 0ms));
}

TEST(TlsStream, ALowWaterMarkNeverHidesTheBytesThatItAsksFor) {
  TlsEnds ends;
  ends.shake_hands();
  // The larger ones take two reads of the socket, of which the first ends within a record.
  for (const size_t size : {100, 40'000, 131'072, 140'000, 170'000}) {
    const std::string bytes = numbered_bytes(size);
    const std::jthread writer([&] { write_in_parts(*ends.client, bytes); });
    std::string read = read_by_polling(*ends.server, 32);
    size_t done = read.size();
    read.resize(size);
    while (done < size) {
      ends.server->set_low_water_mark(size - done);
      ASSERT_TRUE(polls_readable(*ends.server)) << size;
      done += ends.server->read_some(std::as_writable_bytes(std::span(read)).subspan(done));
    }
    ends.server->set_low_water_mark(1);
    EXPECT_TRUE(read == bytes) << size;
  }
}

TEST(TlsStream, WhatCountsAsWrittenArrivesWithNoFurtherCallAndTheRestMayMove) {
  TlsEnds ends;
  ends.shake_hands();
  const std::string bytes = numbered_bytes(size_t{24} << 20);  // more than the kernel buffers
  size_t written = 0;
  while (const size_t count = ends.client->write_some(std::array{as_bytes(bytes).subspan(written)}))
    written += count;
  ASSERT_LT(written, bytes.size());
  EXPECT_TRUE(read_by_polling(*ends.server, written) == bytes.substr(0, written));

  // From another buffer, and at first fewer bytes than were offered before.
  const std::string rest = bytes.substr(written, 300'000);
  const std::jthread writer([&] {
    write_in_parts(*ends.client, rest.substr(0, 7));
    write_in_parts(*ends.client, rest.substr(7));
  });
  EXPECT_TRUE(read_by_polling(*ends.server, rest.size()) == rest);
}

TEST(TlsStream, AnEndThatHasStoppedWritingIsReadToItsEndAndStillReads) {
  TlsEnds ends;
  ends.shake_hands();
  write_in_parts(*ends.client, "last words");
  ends.client->shut_down_writing();
  EXPECT_EQ(read_by_polling(*ends.server, 10, 3), "last words");
  EXPECT_THAT(error_of([&] { read_by_polling(*ends.server, 1); }), HasSubstr("was closed"));
  write_in_parts(*ends.server, "answer");
  EXPECT_EQ(read_by_polling(*ends.client, 6), "answer");
}

TEST(TlsStream, WritingToAnEndThatHasGoneIsAnErrorAndNoSignal) {
  TlsEnds ends;
  ends.shake_hands();
  ends.server.reset();
  EXPECT_TRUE(eventually([&] {
    return error_of([&] { write_in_parts(*ends.client, "anybody there?"); }).ends_with("Broken pipe");
  }));
}

TEST(TlsStream, EndsWithDifferentKeysDoNotConnect) {
  TlsEnds ends('x');
  EXPECT_THAT(error_of([&] { ends.shake_hands(); }), HasSubstr("the TLS handshake has failed"));
}

}  // namespace
}  // namespace gradkeel
