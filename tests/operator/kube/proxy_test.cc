// The rules are those of golang.org/x/net/http/httpproxy, which client-go uses.
#include "common/http/proxy.h"

#include <gtest/gtest.h>

#include "common/error/error.h"

namespace gradkeel::http {
namespace {

TEST(Proxy, NoProxyIsReadAsGoReadsIt) {
  struct Case {
    const char* server;
    const char* no_proxy;
    bool direct;
  };
  for (const auto& [server, no_proxy, direct] :
       std::initializer_list<Case>{{"api.example.com", "", false},
                                   {"api.example.com", "a, * ", true},
                                   {"api.example.com", "example.com", true},
                                   {"API.example.com", "other, Api.Example.com ", true},
                                   {"notexample.com", "example.com", false},
                                   {"example.com", ".example.com", false},
                                   {"example.com", "*.example.com", false},
                                   {"api.example.com", "*.example.com", true},
                                   {"api.example.com", "example.com:443", true},
                                   {"api.example.com:6443", "example.com:443", false},
                                   {"api.example.com", ",:443,:,10.0.0.0/8,example.com:x", false},
                                   {"10.96.0.1", "10.96.0.1", true},
                                   {"10.96.0.1", "10.96.0.1:6443", false},
                                   {"10.96.0.1", "10.96.0.10,.0.1", false},
                                   {"10.111.0.1", "10.96.0.0/12", true},
                                   {"10.112.0.1", "10.96.0.0/12", false},
                                   {"10.96.0.1", "10.96.0.1/33,10.96.0.1/,/8", false},
                                   {"fd00::1", "fd00::/8", true},
                                   {"fd00::1", "0.0.0.0/0", false},
                                   {"fd00::1", "[fd00:0::1]:443", true},
                                   {"localhost", "", true},
                                   {"127.8.0.1", "", true},
                                   {"::1", "", true}}) {
    EXPECT_EQ(bypasses_proxy(Address::parse(server, 443), no_proxy), direct)
        << server << " with " << no_proxy;
  }
}

TEST(Proxy, ItsUrlNeedsNoSchemeAndMayHoldEscapedCredentials) {
  EXPECT_EQ(parse_proxy("proxy:3128", "").address.to_string(), "proxy:3128");
  const Proxy proxy = parse_proxy("http://me%40corp:a:b%25%2f@[fd00::1]/", "");
  EXPECT_EQ(proxy.address.to_string(), "[fd00::1]:80");
  EXPECT_EQ(proxy.user, "me@corp");
  EXPECT_EQ(proxy.password, "a:b%/");
  EXPECT_THROW(parse_proxy("http://proxy:port", ""), InvalidInput);
}

}  // namespace
}  // namespace gradkeel::http
