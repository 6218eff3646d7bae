// A client of the test daemon that keeps its own copy of the cache, and checks replies against the reference.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "attnd/client/channel/connection.h"
#include "attnd/tests/daemon/harness/process.h"
#include "attnd/tests/reference/random.h"

namespace attnd::testing {

using client::Reply;
using client::Step;

v1::Row row(uint64_t sequence, uint32_t position, uint32_t tokens = 1);
v1::Row rewinding(v1::Row row);
v1::Row with_pages(v1::Row row, const std::vector<uint32_t>& pages, uint32_t keep = 0);

// The reason that the call was refused for, or else "accepted" or "outcome unknown".
// A refusal also has to have a message, and the contract's status code.
std::string outcome_of(const std::function<void()>& call);

// Sends any bytes to any method, and returns the reply's.
std::string raw_call(const client::Client& client, const std::string& method, const std::string& request);

// Sends a request as it is, once, as a client of the contract alone would.
template <typename Response>
Response ask(const client::Client& client, const client::Message& request) {
  Response response;
  client.connection().call(request, response, client.connection().timeout());
  return response;
}

// A wrong reply throws std::runtime_error, since Catch2's assertions are not for other threads.
class Scheduler {
 public:
  // Opens a name that is new, and closes it when it goes.
  explicit Scheduler(const Daemon& daemon = shared_daemon(), uint32_t q_heads = 2 * kKvHeads)
      : Scheduler(daemon.address(), q_heads) {}
  Scheduler(const std::string& address, uint32_t q_heads, const client::Credentials& credentials = {});
  Scheduler(const Scheduler&) = delete;
  Scheduler& operator=(const Scheduler&) = delete;
  ~Scheduler();

  // With random q, k and v, and this scheduler's handle.
  Step make_step(const std::vector<v1::Row>& rows, uint32_t layer = 0, v1::DType dtype = v1::DTYPE_BF16);
  // With a large request and a larger reply. It can be sent any number of times.
  Step make_bulky_step();
  // To be called in the order that the steps ran in.
  void check(const Step& step, const Reply& reply);
  // As a unary call, once, and unchecked.
  Reply send(Step step) const;
  Reply run(const Step& step);
  Reply run(const std::vector<v1::Row>& rows, uint32_t layer = 0) { return run(make_step(rows, layer)); }
  void fork(uint64_t source, const std::vector<uint64_t>& targets, std::optional<uint32_t> length = {});

  // Opens the name again, with a lease that only its own calls renew.
  void open_unrenewed(std::chrono::seconds lease) { session = client.open(name, lease).reader(); }

  // In layer 0; 0 if there is no such sequence.
  uint32_t length_of(uint64_t sequence) const;
  double metric(const std::string& name) const { return client.metrics().at("attnd_" + name); }
  uint32_t free_pages() const { return client.describe().cache().free_pages(); }

  const std::string name;
  const client::Client client;
  client::Session session;

 private:
  struct Held {
    std::vector<float> k;
    std::vector<float> v;
  };

  void check_append(const Step& step, const Reply& reply, const v1::Row& row, uint32_t first_token);
  void check_attention(const Step& step, const Reply& reply, const v1::Row& row, uint32_t first_token);

  uint32_t q_heads_;
  v1::DType cache_dtype_;
  reference::Random random_;
  std::map<std::pair<uint64_t, uint32_t>, Held> held_;  // by sequence and layer
};

}  // namespace attnd::testing
