// The commands that save, restore or free what the daemon holds.
#include <csignal>

#include "attnd/client/attnctl/commands.h"
#include "attnd/client/waiting.h"

namespace attnd::attnctl {
namespace {

using Transfer = v1::Contents (client::Client::*)(const std::filesystem::path&) const;

Report transfer(const Daemon& daemon, const std::string& file, Transfer run) {
  if (file.empty()) throw BadUsage("the file's name is empty");
  const client::Interruptible by_signals(throw_if_interrupted);
  const client::Clock::time_point start = client::Clock::now();
  const v1::Contents contents = (daemon.connect().*run)(file);
  const double seconds = std::chrono::duration<double>(client::Clock::now() - start).count();
  return {{"names", contents.names()},
          {"sequences", contents.sequences()},
          {"published_pages", contents.published_pages()},
          {"bytes", contents.bytes()},
          {"seconds", seconds},
          {"gb_per_second", static_cast<double>(contents.bytes()) / seconds / 1e9}};
}

}  // namespace

Report save(const Daemon& daemon, const std::string& file) {
  std::signal(SIGXFSZ, SIG_IGN);  // a file that is too large then fails as on a full disk
  return transfer(daemon, file, &client::Client::save);
}

Report restore(const Daemon& daemon, const std::string& file) {
  return transfer(daemon, file, &client::Client::restore);
}

Report close(const Daemon& daemon, const std::string& name) {
  const client::Client client = daemon.connect();
  const v1::Name found = require_name(client, name);
  client.open(name).close();
  return {{"sequences", found.sequences()}, {"pages", found.pages()}};
}

Report drop_prefixes(const Daemon& daemon) { return {{"pages", daemon.connect().drop_prefixes()}}; }

}  // namespace attnd::attnctl
