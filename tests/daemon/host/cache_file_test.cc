// --cache-file.
#include <sys/resource.h>

#include <csignal>

#include "attnd/tests/daemon/harness/chat.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

namespace fs = std::filesystem;

Finished stop(Daemon& daemon) {
  daemon.signal(SIGTERM);
  return daemon.wait();
}

// The file of a daemon that had a sequence in each tier, and a prefix that no sequence held.
struct SavedCache {
  SavedCache() {
    Daemon daemon(flags);
    CHECK_THAT(daemon.err(), ContainsSubstring("the cache starts empty") && !ContainsSubstring("warn"));
    Chat chat(daemon.address(), "chat");
    for (const uint64_t id : {1, 2, 3}) chat.write(id, extended({}, 70, id));
    chat.session.swap_out({2});
    chat.session.publish(3, keys_of(chat.texts[3]));
    chat.release(3);
    texts = chat.texts;
    REQUIRE(stop(daemon).code == 0);
    bytes = read_file(path);
  }

  const TempFolder folder;
  const std::string path = folder.path("cache");
  const Words flags = chat_flags(32, "1MiB") + Words{"--cache-file", path, "--drain-timeout=0"};
  std::map<uint64_t, Text> texts;
  std::string bytes;
};

TEST_CASE_METHOD(SavedCache, "A clean stop keeps every name, sequence and prefix for the next start", "[cache-file]") {
  CHECK(fs::status(path).permissions() == (fs::perms::owner_read | fs::perms::owner_write));
  for (int start = 0; start < 2; ++start) {
    Daemon daemon(flags);
    Chat chat(daemon.address(), "chat");
    CHECK(chat.session.resumed());
    chat.texts = texts;
    chat.check_lengths();
    CHECK(chat.session.list({2}).at(0).swapped() == (start == 0));
    CHECK(chat.adopt(4 + start, extended({}, 70, 3)) == 64);
    for (const auto& [id, text] : chat.texts) chat.write(id, extended(text, 3, 9));
    texts = chat.texts;
    CHECK(stop(daemon).code == 0);
    CHECK_FALSE(fs::exists(path + ".old"));
  }
}

TEST_CASE_METHOD(SavedCache, "After a crash the cache starts empty, and the stale file is named and kept",
                 "[cache-file]") {
  Daemon(flags).signal(SIGKILL);
  const Daemon daemon(flags);
  CHECK_THAT(daemon.err(), ContainsSubstring("ended without saving") && ContainsSubstring(path + ".old"));
  const client::Client client(daemon.address());
  CHECK(client.names().empty());
  CHECK(client.restore(path + ".old").sequences() == 2);
}

TEST_CASE_METHOD(SavedCache, "A file that cannot be restored stops the start, and is left as it is", "[cache-file]") {
  const auto check_refused = [&](const std::string& contents, const Words& more, int code, const std::string& cause) {
    folder.write("cache", contents);
    check_fails(try_to_start(flags + more + Words{"--log-level=error"}), code, cause);
    CHECK((read_file(path) == contents));
  };
  std::string flipped = bytes;
  flipped[flipped.size() / 2] ^= 1;
  check_refused(flipped, {}, 2, "damaged");
  check_refused(bytes.substr(0, bytes.size() - 1), {}, 2, "cut short");
  check_refused("somebody's notes", {}, 2, "not a saved cache");
  check_refused(bytes, {"--page-size=32"}, 2, "another shape");
  check_refused(bytes, {"--pages=2", "--host-cache-size=0"}, 1, "too large");
}

TEST_CASE_METHOD(SavedCache, "A stop that meets a full disk fails, and leaves the older file whole", "[cache-file]") {
  Daemon daemon(flags);
  const rlimit half = {bytes.size() / 2, bytes.size() / 2};
  REQUIRE(prlimit(daemon.pid(), RLIMIT_FSIZE, &half, nullptr) == 0);
  const Finished finished = stop(daemon);
  CHECK(finished.code == 1);
  CHECK_THAT(finished.err, ContainsSubstring("was not saved") && ContainsSubstring("File too large"));
  CHECK((read_file(path + ".old") == bytes));
  CHECK_FALSE((fs::exists(path) || fs::exists(path + ".partial")));
}

TEST_CASE("A path that a daemon could not save to is refused at the start", "[cache-file]") {
  const TempFolder folder;
  const Daemon first({"--cache-file", folder.path("cache")});
  check_fails(try_to_start({"--cache-file", folder.path("cache")}), 1, "another daemon is using");
  check_fails(try_to_start({"--cache-file", folder.path("absent/cache")}), 1, "No such file");
  fs::create_directory(folder.path("folder"));
  check_fails(try_to_start({"--cache-file", folder.path("folder")}), 1, "not a regular file");
  check_fails(try_to_start({"--cache-file", ""}), 2, "--cache-file");
}

}  // namespace
}  // namespace attnd::testing
