// The flags' spelling. Whether their values make a cache that can be served is the engine's to say.
#include "attnd/server/config/flags.h"

#include <spdlog/fmt/fmt.h>

#include <CLI/CLI.hpp>
#include <charconv>
#include <cmath>
#include <map>
#include <stdexcept>

#include "attnd/runtime/engine.h"
#include "attnd/server/base/quote.h"
#include "attnd/server/config/model_config.h"

namespace attnd::server {
namespace {

using std::chrono::milliseconds;
using std::chrono::nanoseconds;

// A kind of value: a number that is not negative, then one of some units.
struct Quantity {
  const char* type_name;
  const char* rule;
  std::map<std::string, double> units;  // in lower case
};

const Quantity kCount = {"N", "a whole number", {{"", 1}}};
const Quantity kSize = {"SIZE",
                        "a size such as 512MiB or 40GiB",
                        {{"", 1},
                         {"b", 1},
                         {"kb", 1e3},
                         {"mb", 1e6},
                         {"gb", 1e9},
                         {"tb", 1e12},
                         {"kib", 0x1p10},
                         {"mib", 0x1p20},
                         {"gib", 0x1p30},
                         {"tib", 0x1p40}}};
const Quantity kTime = {"TIME", "a time such as 50ms or 2s", {{"us", 1e3}, {"ms", 1e6}, {"s", 1e9}, {"m", 60e9}}};

constexpr uint64_t kDayNanoseconds = nanoseconds(std::chrono::hours(24)).count();
constexpr uint32_t kLongestPattern = 4096;
constexpr uint64_t kLargestExact = uint64_t{1} << 53;  // of the whole numbers that a double holds

// In bytes or nanoseconds, where it has a unit. Zero needs none.
uint64_t parse(const std::string& flag, const std::string& text, const Quantity& kind, uint64_t least, uint64_t most) {
  double number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = kind.units.find(CLI::detail::to_lower(CLI::detail::trim_copy(end)));
  const bool fraction_of_one = *end == '\0' && number != std::floor(number);
  if (error != std::errc() || !(number >= 0) || fraction_of_one || (unit == kind.units.end() && text != "0")) {
    throw std::runtime_error(fmt::format("{} is {}, but must be {}", flag, quote(text), kind.rule));
  }
  if (number > 0) number = std::ceil(number * unit->second);
  if (number < static_cast<double>(least) || number > static_cast<double>(most)) {
    const char* suffix = &kind == &kTime ? " ns" : &kind == &kSize ? " bytes" : "";
    throw std::runtime_error(fmt::format("{} is {}, but must be from {} to {}{}", flag, text, least, most, suffix));
  }
  return static_cast<uint64_t>(number);
}

// Declares the flags of one group of --help.
class Group {
 public:
  Group(CLI::App& app, std::string name) : app_(app), name_(std::move(name)) {}

  CLI::Option* text(const std::string& flag, const std::string& type, const std::string& help,
                    const std::function<void(const std::string&)>& set) {
    return app_.add_option_function<std::string>(flag, set, help)->type_name(type)->group(name_);
  }

  template <typename T>
  CLI::Option* word(const std::string& flag, const std::string& type, T& to, const std::string& help) {
    return text(flag, type, help, [&to](const std::string& value) { to = value; });
  }

  CLI::Option* list(const std::string& flag, const std::string& type, std::vector<std::string>& to,
                    const std::string& help) {
    return app_.add_option(flag, to, help)->type_name(type)->group(name_)->take_all()->allow_extra_args(false);
  }

  CLI::Option* toggle(const std::string& flag, bool& to, const std::string& help) {
    return app_.add_flag(flag, to, help)->group(name_);
  }

  template <typename T>
  CLI::Option* number(const std::string& flag, T& to, const std::string& help, uint64_t least = 1,
                      uint64_t most = UINT32_MAX, const Quantity& kind = kCount) {
    return text(flag, kind.type_name, help,
                [=, &to, &kind](const std::string& value) { to = parse(flag, value, kind, least, most); });
  }

  template <typename T>
  CLI::Option* limit(const std::string& flag, T& to, const std::string& help, uint64_t most = UINT32_MAX) {
    return number(flag, to, fmt::format("{} (default {})", help, to), 1, most);
  }

  CLI::Option* time(const std::string& flag, milliseconds& to, const std::string& help, nanoseconds least = {}) {
    return text(flag, kTime.type_name, help, [=, &to](const std::string& value) {
      to = std::chrono::ceil<milliseconds>(nanoseconds(parse(flag, value, kTime, least.count(), kDayNanoseconds)));
    });
  }

  template <typename T>
  CLI::Option* choice(const std::string& flag, T& to, const std::vector<std::pair<std::string, T>>& choices,
                      const std::string& help) {
    std::string names;
    for (const auto& [name, value] : choices) names += (names.empty() ? "" : "|") + name;
    return text(flag, names, help, [=, &to](const std::string& value) {
      const auto chosen = std::ranges::find(choices, value, &std::pair<std::string, T>::first);
      if (chosen == choices.end())
        throw std::runtime_error(fmt::format("{} is {}, but must be {}", flag, quote(value), names));
      to = chosen->second;
    });
  }

 private:
  CLI::App& app_;
  std::string name_;
};

void add_daemon_flags(Group group, Flags& flags) {
  namespace level = spdlog::level;
  group.word("--listen", "ADDRESS", flags.listen, "HOST:PORT or unix:PATH (default " + flags.listen + ")");
  group.word("--metrics-listen", "HOST:PORT", flags.metrics_listen, "Serve Prometheus text there, at /metrics");
  group.word("--lane", "PATH", flags.lanes.path, "A Unix socket at which clients on this host get shared-memory lanes");
  group.limit("--max-lanes", flags.lanes.most, "Lanes open at once", 1024);
  group.number("--lane-size", flags.lanes.bytes, "Each lane's memory, from 64KiB to 1GiB (default 32MiB)", 1U << 16,
               1U << 30, kSize);
  group.word("--cache-file", "PATH", flags.cache_file,
             "Restore the cache from it at the start, and save it at a clean stop");
  group.time("--drain-timeout", flags.drain_timeout, "How long calls may go on after SIGTERM (default 5s)");
  group.choice("--log-level", flags.log.level,
               {{"debug", level::debug}, {"info", level::info}, {"warn", level::warn}, {"error", level::err}},
               "What is logged to stderr (default info)");
  group.choice("--log-format", flags.log.is_json, {{"text", false}, {"json", true}},
               "One line an event (default text)");
}

void add_access_flags(Group group, AccessFlags& access) {
  CLI::Option* cert = group.word("--tls-cert", "FILE", access.tls_cert, "Serve TLS, with this PEM certificate chain");
  cert->needs(group.word("--tls-key", "FILE", access.tls_key, "And this private key")->needs(cert));
  group.word("--tls-client-ca", "FILE", access.tls_client_ca, "Require a client certificate that one of these signed")
      ->needs(cert);
  group.word("--token-file", "FILE", access.token_file, "Require this bearer token with every call");
  group.toggle("--allow-unauthenticated", access.allow_unauthenticated,
               "Listen beyond loopback with neither a token nor client certificates");
  group.choice<mode_t>("--socket-access", access.socket_mode, {{"owner", 0600}, {"group", 0660}, {"all", 0666}},
                       "Who may connect to the Unix sockets (default owner)");
}

void add_load_flags(Group group, LoadFlags& load) {
  group.limit("--max-connections", load.connections, "gRPC connections", 65536);
  group.limit("--max-calls", load.calls, "Calls and streams in progress", 16384);
  group.number("--max-arriving-bytes", load.arriving_bytes, "Requests that are not yet parsed (default 576MiB)", 1,
               kLargestExact, kSize);
  group.number("--max-queued-bytes", load.queued_bytes, "Parsed requests, their work and replies (default 512MiB)",
               1U << 20, kLargestExact, kSize);
  group.choice("--flow-window", load.adapts_window, {{"fixed", false}, {"adaptive", true}},
               "adaptive is faster from far away, but trusts clients to read (default fixed)");
  group.time("--peer-timeout", load.peer_timeout, "Close a connection whose peer is dead this long (default 20s)",
             std::chrono::seconds(1));
}

void add_backend_flags(Group group, EngineConfig& engine) {
  group.choice("--backend", engine.backend,
               {{"auto", BackendChoice::kAuto}, {"cuda", BackendChoice::kCuda}, {"cpu", BackendChoice::kCpu}},
               "auto (the default) takes a usable GPU, or else the CPU");
  group.number("--gpu", engine.gpu, "Which GPU, as CUDA numbers them (default 0); implies --backend cuda", 0,
               INT32_MAX);
  group.toggle("--batch-invariant", engine.batch_invariant, "A token has the same bits in any step");
  group.text("--park-after", "TIME|never", "Silence after which the kernel leaves the GPU (default 50ms)",
             [&](const std::string& value) {
               engine.park_after.reset();
               if (value == "never") return;
               engine.park_after = nanoseconds(parse("--park-after", value, kTime, 0, kDayNanoseconds));
             });
  group.choice("--look-ahead", engine.look_ahead, {{"on", true}, {"off", false}},
               "Fetch the likely next step's K and V between steps (default on)");
  group.number("--cpu-threads", engine.cpu_threads, "The CPU backend's threads (default: one a core)", 0);
  group.time("--stall-timeout", engine.stall_timeout, "Exit if the backend is this late with an answer (default 10s)");
}

// Adds the layers of one --layer. What it does not give is as in `layer`.
void add_layers(std::vector<LayerConfig>& layers, const std::string& text, LayerConfig layer) {
  uint32_t count = 1;
  const std::map<std::string, uint32_t*> numbers = {{"kv_heads", &layer.kv_heads}, {"head_dim", &layer.head_dim},
                                                    {"v_dim", &layer.v_dim},       {"window", &layer.window},
                                                    {"chunk", &layer.chunk},       {"count", &count}};
  for (const std::string& part : CLI::detail::split(text, ',')) {
    const size_t equals = part.find('=');
    const std::string key = part.substr(0, equals);
    if (part == "latent") {
      layer.latent = true;
    } else if (equals != std::string::npos && numbers.contains(key)) {
      *numbers.at(key) =
          parse("--layer's " + key, part.substr(equals + 1), kCount, key == "window" || key == "chunk" ? 0 : 1,
                key == "count" ? kLongestPattern : UINT32_MAX);
    } else {
      throw std::runtime_error(fmt::format(
          "--layer has {}, but takes only kv_heads=N, head_dim=N, v_dim=N, window=N, chunk=N, latent and count=N",
          quote(part)));
    }
  }
  layers.insert(layers.end(), count, layer);
}

// The pattern repeats up to `count`.
std::vector<LayerConfig> layers_of(const std::vector<std::string>& pattern, std::optional<uint32_t> count,
                                   const CacheConfig& cache) {
  std::vector<LayerConfig> layers;
  for (const std::string& text : pattern) add_layers(layers, text, {cache.kv_heads, cache.head_dim});
  const size_t period = layers.size();
  if (count && (*count < period || *count > kLongestPattern)) {
    throw std::runtime_error(fmt::format("--layers is {}, but must be from the {} that --layer gives to {}", *count,
                                         period, kLongestPattern));
  }
  while (layers.size() < count.value_or(0)) layers.push_back(layers[layers.size() - period]);
  return layers;
}

void add_cache_flags(Group group, CacheConfig& cache, std::optional<std::string>& model, ModelShape& shape,
                     std::vector<std::string>& pattern) {
  CLI::Option* model_flag = group.word("--model", "FILE", model,
                                       "A Hugging Face config.json; gives each layer its shape, unless other flags do");
  group
      .choice("--free-windows", shape.has_windows, {{"on", true}, {"off", false}},
              "The model's sliding layers give back the pages behind their windows (default off)")
      ->needs(model_flag);
  group.number("--layers", shape.layers, fmt::format("Layers (default {})", cache.layers));
  group.number("--kv-heads", shape.kv_heads, fmt::format("K/V heads (default {})", cache.kv_heads));
  group.number("--head-dim", shape.head_dim, fmt::format("A multiple of 4 up to 512 (default {})", cache.head_dim));
  group
      .list("--layer", "SHAPE", pattern,
            "For layers that differ, one for each run of them; the runs repeat up to --layers. "
            "Any of kv_heads=N,head_dim=N,v_dim=N,window=N,chunk=N,latent,count=N")
      ->excludes(model_flag);
  group.choice("--kv-dtype", cache.dtype, {{"bf16", DType::kBF16}, {"f16", DType::kF16}, {"fp8", DType::kFP8}},
               "How keys and values are stored (default bf16)");
  group.choice("--pack", cache.packed, {{"on", true}, {"off", false}},
               "Pack bf16 without loss, so that decode reads a quarter less (default off)");
  group.limit("--page-size", cache.page_size, "Tokens a page, a power of two up to 256");
  CLI::Option* pages = group.number("--pages", cache.pages, "The cache's size in pages");
  group
      .number("--cache-size", cache.bytes, "Or in bytes (default: 90% of the GPU's free memory; 1GiB on the CPU)", 1,
              kLargestExact, kSize)
      ->excludes(pages);
  group.number("--host-cache-size", cache.host_bytes,
               "Host memory for evicted prefixes and swapped sequences (default 0)", 0, kLargestExact, kSize);
  group.number("--scheduler-pages", cache.scheduler_pages, "Pages that schedulers allocate themselves (default 0)", 0);
}

void add_limit_flags(Group group, Limits& limits) {
  group.limit("--max-rows", limits.rows, "Rows a step");
  group.limit("--max-tokens", limits.tokens, "Tokens a step");
  group.limit("--max-q-heads", limits.q_heads, "Query heads");
  group.limit("--max-context", limits.context, "Tokens a sequence");
  group.limit("--max-sequences", limits.sequences, "Sequences, of all names");
  group.limit("--max-names", limits.names, "Open names");
  group.limit("--max-table-entries", limits.table_entries, "Entries in all page tables", kLargestExact);
  group.number("--max-message-bytes", limits.message_bytes, "A request or its reply, up to 1GiB (default 256MiB)", 4096,
               1U << 30, kSize);
}

void add_test_flags(Group group, TestHooks& hooks) {
  group.toggle("--test-poison", hooks.poison, "");
  group.number("--test-hang-after", hooks.hang_after, "", 0);
  group.number("--test-first-command", hooks.first_command, "", 0, kLargestExact);
}

}  // namespace

std::optional<Flags> parse_flags(int argc, const char* const* argv) try {
  Flags flags;
  CacheConfig& cache = flags.engine.cache;
  std::optional<std::string> model;
  ModelShape shape;
  std::vector<std::string> pattern;

  CLI::App app("Holds a paged K/V cache, and serves attention over it through gRPC.", "attnd");
  app.set_version_flag("--version", std::string("attnd ") + version());
  app.option_defaults()->take_last();
  add_daemon_flags({app, "Daemon"}, flags);
  add_access_flags({app, "Access"}, flags.access);
  add_backend_flags({app, "Backend"}, flags.engine);
  add_cache_flags({app, "Cache"}, cache, model, shape, pattern);
  add_limit_flags({app, "Limits"}, flags.engine.limits);
  add_load_flags({app, "Load"}, flags.load);
  add_test_flags({app, ""}, flags.engine.test_hooks);  // a group without a name is hidden
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return std::nullopt;
  }

  if (flags.cache_file == "") throw BadFlag("--cache-file is empty, but must name a file");
  if (flags.metrics_listen.value_or("").starts_with("unix:")) throw BadFlag("--metrics-listen must be HOST:PORT");
  shape.has_chunks = cache.scheduler_pages == 0;
  if (model) shape = read_model_shape(*model, shape);
  flags.model_layers = shape.model_layers;
  flags.model_findings = shape.findings;
  cache.by_layer = shape.by_layer;
  cache.layers = shape.layers.value_or(cache.layers);
  cache.kv_heads = shape.kv_heads.value_or(cache.kv_heads);
  cache.head_dim = shape.head_dim.value_or(cache.head_dim);
  if (!pattern.empty()) cache.by_layer = layers_of(pattern, shape.layers, cache);
  return flags;
} catch (const std::runtime_error& error) {
  throw BadFlag(error.what());
}

}  // namespace attnd::server
