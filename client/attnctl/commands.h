// attnctl's commands. Each returns a report, or throws one of the errors below, a CallError or a file's error.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <stdexcept>
#include <string>
#include <variant>
#include <vector>

#include "attnd/client/client.h"

namespace attnd::attnctl {

// The daemon answered, and its answer is wrong.
struct WrongResult : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// The command's flags ask for something that this daemon cannot do.
struct BadUsage : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// A call to one of two daemons failed. The text says to which, and where the sequences are now.
struct MoveFailed : std::runtime_error {
  MoveFailed(const std::string& text, bool refused) : std::runtime_error(text), was_refused(refused) {}
  bool was_refused;
};

struct Interrupted : std::runtime_error {
  explicit Interrupted(int number) : std::runtime_error("interrupted"), signal(number) {}
  int signal;
};

// From now on SIGINT and SIGTERM are noted, so that a command can clean up. A second one ends the process.
void catch_interrupts();
void throw_if_interrupted();

struct Field {
  std::string key;  // "a.b" is nested in JSON
  std::variant<bool, uint64_t, double, std::string> value;
};
using Report = std::vector<Field>;

struct Daemon {
  std::string address;
  std::chrono::milliseconds timeout;
  client::Credentials credentials;

  // By default a lost call is an error at once.
  client::Client connect(std::chrono::milliseconds reconnect_timeout = {}) const {
    return client::Client(address, timeout, credentials, reconnect_timeout);
  }
};

struct RunOptions {
  std::string input;
  std::string output;
  uint32_t layer = 0;
  uint32_t chunk = 1024;
  std::optional<float> scale;
  uint32_t window = 0;
  float softcap = 0;
  float k_scale = 1;
  float v_scale = 1;
};

struct LoadOptions {
  uint32_t clients = 1;
  uint32_t rows = 1;
  uint32_t context = 4096;
  uint32_t q_heads = 0;  // 0 means four a K/V head
  uint32_t depth = 1;
  double seconds = 5;
  uint64_t steps = 0;  // a client; 0 means as many as `seconds` allows
};

struct TopOptions {
  double interval = 1;
  uint64_t count = 0;  // 0 means until it is interrupted
};

struct MoveOptions {
  std::string name;
  std::string to;
  std::optional<std::string> to_tls_server_name;
  uint32_t chunk_mib = 4;
};

// As the daemon's --layer takes it.
std::string text_of(const v1::LayerGroup& shape);

// The second throws BadUsage if there is none.
std::optional<v1::Name> find_name(const client::Client& client, const std::string& name);
v1::Name require_name(const client::Client& client, const std::string& name);

Report status(const Daemon& daemon);
Report smoke(const Daemon& daemon);
Report run(const Daemon& daemon, const RunOptions& options);
Report load(const Daemon& daemon, const LoadOptions& options);
Report move(const Daemon& daemon, const MoveOptions& options);
Report save(const Daemon& daemon, const std::string& file);
Report restore(const Daemon& daemon, const std::string& file);
Report close(const Daemon& daemon, const std::string& name);
Report drop_prefixes(const Daemon& daemon);
// A report for each.
std::vector<Report> names(const Daemon& daemon);
std::vector<Report> sequences(const Daemon& daemon, const std::string& name);
// This one makes a report after each interval.
void top(const Daemon& daemon, const TopOptions& options, const std::function<void(const Report&)>& show);

}  // namespace attnd::attnctl
