// Runs one token through the daemon at argv[1], with an engine in the same program.
#include <cstdio>
#include <vector>

#include "attnd/client/client.h"
#include "attnd/runtime/engine.h"

int main(int, char** argv) {
  namespace client = attnd::client;
  const client::Session session = client::Client(argv[1]).open("consumer");
  client::Step step;
  client::add_row(step, 7, 0);
  const std::vector<float> threes(2 * 64, 3);
  *step.mutable_q() = *step.mutable_k() = *step.mutable_v() = client::encode(threes, {1, 2, 64}, attnd::v1::DTYPE_BF16);
  std::printf("daemon: %.1f\n", client::decode(session.step(step).out())[0]);

  attnd::Engine engine({.cache = {.pages = 4}});
  std::printf("engine: %s\n", engine.open("consumer").ok() ? "open" : "refused");
}
