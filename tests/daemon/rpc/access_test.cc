// Who may call, and what the log and the cache give away.
#include <sys/stat.h>

#include <csignal>

#include "attnd/tests/daemon/harness/scheduler.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::chrono_literals;
using client::Credentials;

const std::string kToken = "s3cr3t.t0ken-of+the/daemon=";

// Each certificate signs itself, and so is its own authority.
struct Identity {
  Identity(const TempFolder& folder, const std::string& name)
      : cert(folder.path(name + ".pem")), key(folder.path(name + ".key")) {
    Process openssl("/usr/bin/env", {"openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256",
                                     "-nodes", "-subj", "/CN=" + name, "-addext",
                                     "subjectAltName=IP:127.0.0.1,DNS:" + name, "-out", cert, "-keyout", key});
    REQUIRE(openssl.wait().code == 0);
  }

  std::string cert;
  std::string key;
};

// Of a checked step by a call, and another on a stream.
std::string outcome_with(const Daemon& daemon, const Credentials& credentials) {
  return outcome_of([&] {
    Scheduler s(daemon.address(), kKvHeads, credentials);
    s.run({row(1, 0, 3)});
    client::Stream stream = s.session.stream();
    Step step = s.make_step({row(1, 3)});
    stream.send(step);
    s.check(step, stream.receive());
  });
}

int smoke(const Daemon& daemon, const Words& flags, const Words& environment = {}) {
  return Process("attnctl", Words{"smoke", "--address", daemon.address()} + flags, environment).wait().code;
}

TEST_CASE("With --token-file every method needs the token, but health does not", "[access]") {
  const TempFolder folder;
  const std::string token = folder.write("token", kToken);
  const Daemon daemon({"--token-file", folder.write("saved", "\xEF\xBB\xBF " + kToken + "\r\n\r\n")});
  CHECK(outcome_with(daemon, {.token_file = token}) == "accepted");
  for (const std::string& wrong : {kToken + "x", kToken.substr(1), kToken.substr(0, 5), "S" + kToken.substr(1)}) {
    CHECK(outcome_with(daemon, {.token_file = folder.write("wrong", wrong)}) == "unauthenticated");
  }

  const client::Client stranger(daemon.address());
  const auto& service = *Step::descriptor()->file()->service(0);
  for (int i = 0; i < service.method_count(); ++i) {
    const std::string method = "/attnd.v1.AttentionService/" + std::string(service.method(i)->name());
    CHECK(outcome_of([&] { raw_call(stranger, method, "\xff"); }) == "unauthenticated");
  }
  CHECK(outcome_of([&] { raw_call(stranger, "/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", ""); }) ==
        "unauthenticated");
  CHECK(raw_call(stranger, "/grpc.health.v1.Health/Check", "") == "\x08\x01");

  CHECK(smoke(daemon, {"--token-file", token}) == 0);
  CHECK(smoke(daemon, {}, {"ATTND_TOKEN_FILE=" + token}) == 0);
  CHECK(smoke(daemon, {}) == 4);
}

TEST_CASE("Over TLS each end checks the other's certificate", "[access]") {
  const TempFolder folder;
  const Identity server(folder, "server");
  const Identity member(folder, "member");
  const Identity stranger(folder, "stranger");
  const Words tls = {"--tls-cert", server.cert, "--tls-key", server.key};

  const Daemon daemon(tls);
  CHECK(outcome_with(daemon, {.tls_ca = server.cert}) == "accepted");
  CHECK(outcome_with(daemon, {.tls_ca = server.cert, .tls_server_name = "server"}) == "accepted");
  CHECK(outcome_with(daemon, {.tls_ca = server.cert, .tls_server_name = "other"}) == "outcome unknown");
  CHECK(outcome_with(daemon, {.tls_ca = stranger.cert}) == "outcome unknown");
  CHECK(outcome_with(daemon, {.tls = true}) == "outcome unknown");
  CHECK(outcome_with(daemon, {}) == "outcome unknown");

  const std::string token = folder.write("token", kToken);
  const Daemon mutual(tls + Words{"--tls-client-ca", member.cert, "--token-file", token});
  const auto as = [&](const Identity& who) {
    return Credentials{.token_file = token, .tls_ca = server.cert, .tls_cert = who.cert, .tls_key = who.key};
  };
  CHECK(outcome_with(mutual, as(member)) == "accepted");
  CHECK(outcome_with(mutual, as(stranger)) == "outcome unknown");
  CHECK(outcome_with(mutual, {.token_file = token, .tls_ca = server.cert}) == "outcome unknown");
  const Words flags = {"--tls-ca", server.cert, "--tls-cert", member.cert, "--tls-key", member.key};
  CHECK(smoke(mutual, flags + Words{"--token-file", token}) == 0);
  CHECK(smoke(mutual, flags) == 4);
  CHECK(smoke(mutual, {"--tls-cert", member.cert}) == 2);
}

TEST_CASE("The debug log gives the cause of a failed handshake", "[access]") {
  const TempFolder folder;
  const Identity server(folder, "server");
  Daemon daemon({"--tls-cert", server.cert, "--tls-key", server.key, "--log-level=debug", "--drain-timeout=0"});
  CHECK(outcome_with(daemon, {}) == "outcome unknown");
  daemon.signal(SIGTERM);
  CHECK_THAT(daemon.wait().err, ContainsSubstring("wrong version number"));
}

TEST_CASE("A bad token, certificate or key is an error that names its file", "[access]") {
  const TempFolder folder;
  const Identity one(folder, "one");
  const Identity other(folder, "other");
  check_fails(try_to_start({"--token-file", folder.path("absent")}), 2, "absent: No such file");
  check_fails(try_to_start({"--token-file", ""}), 2, "No such file");
  check_fails(try_to_start({"--token-file", folder.path()}), 2, "directory");
  check_fails(try_to_start({"--token-file", folder.write("blank", " \n")}), 2, "blank: it is empty");
  const Finished two_words = try_to_start({"--token-file", folder.write("two", kToken + "\nmore")});
  check_fails(two_words, 2, "two: a token must be one word");
  CHECK_THAT(two_words.err, !ContainsSubstring(kToken));
  check_fails(try_to_start({"--tls-cert", one.cert}), 2, "--tls-key");
  check_fails(try_to_start({"--tls-client-ca", one.cert}), 2, "--tls-cert");
  check_fails(try_to_start({"--tls-cert", one.key, "--tls-key", one.cert}), 2, "one.key: it holds no certificate");
  check_fails(try_to_start({"--tls-cert", one.cert, "--tls-key", one.cert}), 2, "one.pem: it holds no private key");
  check_fails(try_to_start({"--tls-cert", one.cert, "--tls-key", other.key}), 2,
              "other.key: it is not the certificate's");
}

TEST_CASE("Listening beyond loopback takes authentication, or a flag", "[access]") {
  const TempFolder folder;
  const Identity server(folder, "server");
  const Words everywhere = {"--listen", "0.0.0.0:0"};
  const Words tls = everywhere + Words{"--tls-cert", server.cert, "--tls-key", server.key};
  check_fails(try_to_start(everywhere), 2, "--allow-unauthenticated");
  check_fails(try_to_start(tls), 2, "--allow-unauthenticated");
  CHECK_NOTHROW(Daemon(everywhere + Words{"--allow-unauthenticated"}));
  CHECK_NOTHROW(Daemon(tls + Words{"--tls-client-ca", server.cert}));
  CHECK_THAT(Daemon(everywhere + Words{"--token-file", folder.write("token", kToken)}).err(),
             ContainsSubstring("in the clear"));
  CHECK(outcome_with(Daemon({"--listen", "localhost:0"}), {}) == "accepted");
}

TEST_CASE("Unix sockets are their owner's alone unless a flag says otherwise, whatever the umask", "[access]") {
  const TempFolder folder;
  const auto modes_with = [&](mode_t mask, const Words& flags) {
    mask = umask(mask);
    const Daemon daemon(Words{"--listen", "unix:" + folder.path("socket"), "--lane", folder.path("lane")} + flags);
    umask(mask);
    const auto mode = [&](const char* name) { return int(std::filesystem::status(folder.path(name)).permissions()); };
    return std::vector{mode("socket"), mode("lane")};
  };
  CHECK(modes_with(0, {}) == std::vector{0600, 0600});
  CHECK(modes_with(077, {"--socket-access", "group"}) == std::vector{0660, 0660});
}

TEST_CASE("The log has no token, handle or tensor, even at debug level", "[access]") {
  const TempFolder folder;
  const Credentials credentials{.token_file = folder.write("token", kToken)};
  Daemon daemon({"--token-file", *credentials.token_file, "--log-level=debug", "--drain-timeout=0"});
  Scheduler s(daemon.address(), kKvHeads, credentials);
  Step step = s.make_step({row(1, 7)});
  step.mutable_k()->mutable_data()->replace(0, 12, "tensor-bytes");
  CHECK(outcome_of([&] { s.run(step); }) == "no-sequence");
  s.client.open(s.name);
  CHECK(outcome_of([&] { s.run(step); }) == "stale-handle");
  CHECK(outcome_with(daemon, {.token_file = folder.write("wrong", "near-" + kToken)}) == "unauthenticated");

  daemon.signal(SIGTERM);
  std::ostringstream hexadecimal;
  hexadecimal << std::hex << s.session.handle();
  CHECK_THAT(daemon.wait().err, ContainsSubstring("stale-handle") && ContainsSubstring("unauthenticated") &&
                                    !ContainsSubstring(kToken) && !ContainsSubstring("tensor-bytes") &&
                                    !ContainsSubstring(std::to_string(s.session.handle())) &&
                                    !ContainsSubstring(hexadecimal.str()));
}

TEST_CASE("A name can reach neither another's sequences, nor what a reused page held", "[access]") {
  Scheduler first;
  Scheduler second;
  const auto read = [&](uint32_t layer, uint32_t tokens) {
    v1::ReadCacheRequest request;
    request.set_sequence(1);
    request.set_layer(layer);
    request.set_tokens(tokens);
    return outcome_of([&] { second.session.read(request); });
  };
  for (uint32_t layer = 0; layer < kLayers; ++layer) first.run({row(1, 0, kPageSize)}, layer);
  CHECK(read(0, 1) == "no-sequence");
  CHECK(outcome_of([&] { second.session.fork(1, {2}); }) == "no-sequence");
  second.session.release({1});
  CHECK(first.length_of(1) == kPageSize);

  first.session.release({1});
  second.run({row(1, 0)});  // in the page that was just freed
  CHECK(read(0, 1) == "accepted");
  CHECK(read(0, 2) == "bad-position");
  CHECK(read(1, 1) == "bad-position");
  Step attend = second.make_step({row(1, 1)});
  attend.clear_k();
  attend.clear_v();
  CHECK(outcome_of([&] { second.send(attend); }) == "bad-position");
  CHECK(outcome_of([&] { second.run({row(1, 2)}); }) == "bad-position");
  CHECK(outcome_of([&] { second.session.fork(1, {2}, 2); }) == "bad-position");
  CHECK(outcome_of([&] { second.run({with_pages(row(3, 0), {kSchedulerPages})}); }) == "malformed");
}

}  // namespace
}  // namespace attnd::testing
