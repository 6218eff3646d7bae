// Clients that each decode their own rows, layer after layer. Every step rewinds one token, so the context stays put.
#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <future>
#include <memory>

#include "attnd/client/attnctl/progress.h"
#include "attnd/client/attnctl/temporary_session.h"

namespace attnd::attnctl {
namespace {

using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr uint32_t kFillTokens = 1024;

struct Shared {
  std::atomic<bool> stop = false;
  std::atomic<uint64_t> steps = 0;
};

class Worker {
 public:
  Worker(const Daemon& daemon, const LoadOptions& options, Shared& shared, uint32_t seed)
      : options_(options), shared_(shared), temporary_(daemon), random_(seed) {}

  // Appends each row's context, in every layer.
  void fill() {
    const uint32_t chunk = temporary_.tokens_a_step(std::min(kFillTokens, options_.context), 0);
    std::vector<client::Step> whole;  // by group
    for (const v1::LayerGroup& shape : temporary_.layers().groups()) whole.push_back(random_append(shape, chunk));
    for (uint32_t position = 0; position < options_.context; position += chunk) {
      const uint32_t count = std::min(chunk, options_.context - position);
      std::vector<client::Step> steps = whole;
      for (client::Step& step : steps) {
        *step.mutable_k() = client::slice(step.k(), 0, count);
        if (step.has_v()) *step.mutable_v() = client::slice(step.v(), 0, count);
        step.set_skip_read_back(true);
        client::add_row(step, 0, position, count);
      }
      for (uint64_t i = 0; i < uint64_t{options_.rows} * temporary_.cache().layers() && !shared_.stop; ++i) {
        client::Step& step = step_for(steps, i / options_.rows);
        step.mutable_rows(0)->set_sequence(i % options_.rows);
        temporary_.session().step(step);
      }
    }
  }

  void decode() {
    std::vector<client::Step> steps;  // by group
    for (const v1::LayerGroup& shape : temporary_.layers().groups()) steps.push_back(decode_step(shape));
    client::Stream stream = temporary_.session().stream();
    std::deque<Clock::time_point> sent_at;
    for (uint64_t sent = 0;;) {
      const bool more = !shared_.stop && (options_.steps == 0 || sent < options_.steps);
      if (more && sent_at.size() < options_.depth) {
        client::Step& step = step_for(steps, sent++);
        sent_at.push_back(Clock::now());
        stream.send(step);
        continue;
      }
      if (sent_at.empty()) break;
      const client::Step& step = step_for(steps, latencies_.size());
      const client::Reply reply = stream.receive();
      latencies_.push_back(std::chrono::duration<float, std::micro>(Clock::now() - sent_at.front()).count());
      sent_at.pop_front();
      ++shared_.steps;
      if (reply.k_rd().data() != step.k().data() || reply.v_rd().data() != step.v().data()) {
        throw WrongResult("k_rd or v_rd is not what was sent");
      }
    }
    stream.finish();
  }

  const std::vector<float>& latencies() const { return latencies_; }  // in µs
  uint32_t q_heads(uint32_t layer) const {
    return options_.q_heads > 0 ? options_.q_heads : temporary_.q_heads(temporary_.layers()[layer], 4);
  }

 private:
  client::Step& step_for(std::vector<client::Step>& by_group, uint64_t turn) const {
    const uint32_t layer = turn % temporary_.cache().layers();
    client::Step& step = by_group[temporary_.layers().group_of(layer)];
    step.set_layer(layer);
    return step;
  }

  v1::Tensor random_tensor(uint32_t tokens, uint32_t heads, uint32_t dim) {
    const v1::DType dtype = temporary_.cache().dtype() == v1::DTYPE_F16 ? v1::DTYPE_F16 : v1::DTYPE_BF16;
    return client::encode(exact_values(size_t{tokens} * heads * dim, random_), {tokens, heads, dim}, dtype);
  }

  client::Step random_append(const v1::LayerGroup& shape, uint32_t tokens) {
    client::Step step = temporary_.new_step(0);
    *step.mutable_k() = random_tensor(tokens, shape.kv_heads(), shape.head_dim());
    if (!shape.latent()) *step.mutable_v() = random_tensor(tokens, shape.kv_heads(), shape.v_dim());
    return step;
  }

  client::Step decode_step(const v1::LayerGroup& shape) {
    client::Step step = random_append(shape, options_.rows);
    for (uint32_t row = 0; row < options_.rows; ++row)
      client::add_row(step, row, options_.context - 1).set_rewind(true);
    *step.mutable_q() = random_tensor(options_.rows, q_heads(shape.layers(0)), shape.head_dim());
    return step;
  }

  const LoadOptions& options_;
  Shared& shared_;
  TemporarySession temporary_;
  std::mt19937 random_;
  std::vector<float> latencies_;
};

// Runs `task` on every worker at once, and calls `tick` meanwhile. An error in any of them, or Ctrl-C, stops them all.
void in_parallel(std::deque<Worker>& workers, Shared& shared, void (Worker::*task)(),
                 const std::function<void()>& tick) {
  const auto stopping_on_error = [&](const auto& action) {
    try {
      action();
    } catch (...) {
      shared.stop = true;
      throw;
    }
  };
  std::vector<std::future<void>> running;
  stopping_on_error([&] {
    for (Worker& worker : workers) {
      running.push_back(std::async(std::launch::async, stopping_on_error, std::bind_front(task, &worker)));
    }
    for (std::future<void>& future : running) {
      do {
        throw_if_interrupted();
        tick();
      } while (future.wait_for(50ms) == std::future_status::timeout);
      future.get();
    }
  });
}

// By the last token of the context.
uint32_t tokens_seen(const v1::LayerGroup& shape, uint32_t context) {
  if (shape.chunk() != 0) return (context - 1) % shape.chunk() + 1;
  return shape.window() != 0 ? std::min(shape.window(), context) : context;
}

void check_fits(const LoadOptions& options, const v1::DescribeResponse& description) {
  const auto require = [](const char* flag, uint32_t value, uint32_t limit) {
    if (value > limit) throw BadUsage(fmt::format("{} is {}, but the daemon's limit is {}", flag, value, limit));
  };
  require("--rows", options.rows, description.limits().rows());
  require("--context", options.context, description.limits().context());
  require("--q-heads", options.q_heads, description.limits().q_heads());
  const uint32_t page_size = description.cache().page_size();
  const client::Layers layers(description);
  for (const v1::LayerGroup& shape : layers.groups()) {
    if (options.q_heads % shape.kv_heads() != 0) {
      throw BadUsage(fmt::format("--q-heads is {}, but must be a multiple of {}", options.q_heads, shape.kv_heads()));
    }
    const uint64_t pages =
        uint64_t{options.clients} * options.rows * ((tokens_seen(shape, options.context) - 1) / page_size + 1);
    if (pages > shape.free_pages()) {
      throw BadUsage(fmt::format("--clients, --rows and --context need {} pages, but the daemon has {} free", pages,
                                 shape.free_pages()));
    }
  }
}

// Of K and V that one row attends to, as a mean over the layers.
double row_bytes(const v1::DescribeResponse& description, uint32_t context) {
  const client::Layers layers(description);
  uint64_t elements = 0;
  for (const v1::LayerGroup& shape : layers.groups())
    elements += shape.layers_size() * client::token_elements(shape) * tokens_seen(shape, context);
  return static_cast<double>(elements * client::size_of(description.cache().dtype())) / layers.size();
}

double percentile(std::vector<float>& values, size_t percent) {
  const auto nth = values.begin() + static_cast<ptrdiff_t>((values.size() * percent + 99) / 100 - 1);
  std::ranges::nth_element(values, nth);
  return *nth;
}

}  // namespace

Report load(const Daemon& daemon, const LoadOptions& options) {
  const v1::DescribeResponse description = daemon.connect().describe();
  check_fits(options, description);
  Shared shared;
  std::deque<Worker> workers;
  for (uint32_t i = 0; i < options.clients; ++i) workers.emplace_back(daemon, options, shared, i);

  Clock::time_point start;
  const auto elapsed = [&] { return Seconds(Clock::now() - start).count(); };
  ProgressLine progress;
  in_parallel(workers, shared, &Worker::fill, [&] { progress.show("filling the cache"); });
  start = Clock::now();
  in_parallel(workers, shared, &Worker::decode, [&] {
    progress.show(fmt::format("{:.1f} s, {} steps", elapsed(), shared.steps.load()));
    if (options.steps == 0 && elapsed() >= options.seconds && shared.steps > 0) shared.stop = true;
  });
  const double seconds = elapsed();

  std::vector<float> latencies;
  for (const Worker& worker : workers) std::ranges::copy(worker.latencies(), std::back_inserter(latencies));
  const v1::Cache& cache = description.cache();
  const double steps_per_second = static_cast<double>(latencies.size()) / seconds;
  const double step_bytes = options.rows * row_bytes(description, options.context);
  return {{"backend", description.backend()},
          {"clients", options.clients},
          {"rows", options.rows},
          {"context", options.context},
          {"q_heads", workers.front().q_heads(0)},
          {"layers", cache.layers()},
          {"depth", options.depth},
          {"steps", latencies.size()},
          {"seconds", seconds},
          {"steps_per_second", steps_per_second},
          {"gb_per_second", steps_per_second * step_bytes / 1e9},
          {"p50_us", percentile(latencies, 50)},
          {"p99_us", percentile(latencies, 99)}};
}

}  // namespace attnd::attnctl
