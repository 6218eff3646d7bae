// A client of a daemon whose layers differ, with a model in which a token's K and V follow from all tokens up to it.
// So it can check pages that it has adopted, whoever wrote them.
#pragma once

#include <map>
#include <vector>

#include "attnd/tests/daemon/harness/scheduler.h"

namespace attnd::testing {

// For a daemon with a windowed layer and a full one, and a host tier.
Words chat_flags(uint32_t pages, const std::string& host_size);

// A text is a hash for each token, of it and all before it.
using Text = std::vector<uint64_t>;
// The same `theme` gives the same tokens.
Text extended(Text text, uint32_t tokens, uint64_t theme);
std::string keys_of(const Text& text);

// A wrong reply throws std::runtime_error. A refusal is thrown as it is, and leaves `texts` true.
class Chat {
 public:
  Chat(const std::string& address, const std::string& name) : session(client::Client(address).open(name)) {}

  // Appends what the sequence lacks of that text, in every layer, and checks the attention.
  void write(uint64_t sequence, const Text& text);
  // Returns the number of tokens.
  uint32_t adopt(uint64_t sequence, const Text& text);
  void release(uint64_t sequence);
  // These check that the daemon has just `texts`, and all that it holds of one of them.
  void check_lengths() const;
  void check_contents(uint64_t sequence) const;

  client::Session session;
  std::map<uint64_t, Text> texts;  // by sequence
};

}  // namespace attnd::testing
