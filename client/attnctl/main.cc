// attnctl: the command line, the two forms of a report, and the exit codes.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cctype>
#include <cerrno>
#include <cfloat>
#include <charconv>
#include <cmath>
#include <cstring>
#include <nlohmann/json.hpp>

#include "attnd/client/attnctl/commands.h"
#include "attnd/proto/channel/grpc_log.h"

namespace attnd::attnctl {
namespace {

using Json = nlohmann::ordered_json;

constexpr int kExitWrongResult = 1;
constexpr int kExitBadInput = 2;
constexpr int kExitNoAnswer = 3;
constexpr int kExitRefused = 4;
constexpr int kExitSignalBase = 128;
constexpr uint32_t kLinesBetweenHeadings = 20;
constexpr const char* kFooter =
    "Every command takes --address, --timeout, --json, --token-file and --tls*.\n"
    "Exit codes: 0 done, 1 a wrong result, 2 a bad flag or file, 3 no answer from the daemon, 4 refused by it,\n"
    "130 or 143 interrupted.";

struct Arguments {
  std::string address = client::kDefaultAddress;
  double timeout = 60;
  bool json = false;
  client::Credentials credentials;
  std::string name;
  std::string file;
  RunOptions run;
  LoadOptions load;
  TopOptions top;
  MoveOptions move;
};

// Unlike CLI::Range, it turns NaN away.
CLI::Validator between(double least, double most) {
  const auto check = [=](const std::string& text) {
    double value = 0;
    if (CLI::detail::lexical_cast(text, value) && value >= least && value <= most) return std::string();
    return fmt::format("{} is not a number from {:g} to {:g}", text, least, most);
  };
  return {check, ""};
}

// Passes the number on without leading zeros, which CLI11 would take for octal.
CLI::Validator whole(uint32_t least, uint32_t most = UINT32_MAX) {
  const auto check = [=](std::string& text) {
    uint32_t value = 0;
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
    if (error != std::errc() || *end != '\0' || value < least || value > most) {
      return fmt::format("{} is not a whole number from {} to {}", text, least, most);
    }
    text = std::to_string(value);
    return std::string();
  };
  return {check, ""};
}

void add_credential_flags(CLI::App& app, client::Credentials& to) {
  app.add_option("--token-file", to.token_file, "A file with the daemon's bearer token")->envname("ATTND_TOKEN_FILE");
  app.add_flag("--tls", to.tls, "Connect over TLS, which each --tls-* implies");
  app.add_option("--tls-ca", to.tls_ca, "PEM certificates to trust (default: the system's)")->envname("ATTND_TLS_CA");
  app.add_option("--tls-cert", to.tls_cert, "This client's PEM certificate chain")->envname("ATTND_TLS_CERT");
  app.add_option("--tls-key", to.tls_key, "And its private key")->envname("ATTND_TLS_KEY");
  app.add_option("--tls-server-name", to.tls_server_name, "The name in the daemon's certificate (default: the host)");
}

void add_run_flags(CLI::App& command, RunOptions& options) {
  command.add_option("input", options.input, "Safetensors with q, k and v as [tokens, heads, head_dim]")->required();
  command.add_option("output,-o,--output", options.output, "Safetensors for out, lse, k_rd and v_rd")->required();
  command.add_option("--layer", options.layer, "The layer to use")->transform(whole(0));
  command.add_option("--chunk", options.chunk, "Most tokens a step; 1 decodes")->transform(whole(1));
  command.add_option("--scale", options.scale, "Multiplies q . k (default 1 / sqrt(head_dim))")
      ->check(between(-FLT_MAX, FLT_MAX));
  command.add_option("--window", options.window, "Positions a token sees; 0 is all")->transform(whole(0));
  command.add_option("--softcap", options.softcap, "The cap on scores; 0 is none")->check(between(0, FLT_MAX));
  command.add_option("--k-scale", options.k_scale, "The keys' scale on an fp8 cache")->check(between(FLT_MIN, FLT_MAX));
  command.add_option("--v-scale", options.v_scale, "The values' scale on an fp8 cache")
      ->check(between(FLT_MIN, FLT_MAX));
}

void add_load_flags(CLI::App& command, LoadOptions& options) {
  command.add_option("--clients", options.clients, "Clients, each with its own connection")->transform(whole(1, 1024));
  command.add_option("--rows", options.rows, "Rows a step")->transform(whole(1));
  command.add_option("--context", options.context, "Tokens a row attends to")->transform(whole(1));
  command.add_option("--q-heads", options.q_heads, "Query heads; 0 is four a K/V head")->transform(whole(0));
  command.add_option("--depth", options.depth, "Steps that a client keeps in flight")->transform(whole(1, 1024));
  CLI::Option* seconds = command.add_option("--seconds", options.seconds, "How long to run")->check(between(0, 86400));
  command.add_option("--steps", options.steps, "Or, steps a client")
      ->transform(whole(1, 1'000'000'000))
      ->excludes(seconds);
}

void add_top_flags(CLI::App& command, TopOptions& options) {
  command.add_option("--interval", options.interval, "Seconds between lines")->check(between(0.01, 86400));
  command.add_option("--count", options.count, "Lines to print; 0 is until Ctrl-C")->transform(whole(0));
}

void add_move_flags(CLI::App& command, MoveOptions& options) {
  command.add_option("name", options.name, "The name to move")->required();
  command.add_option("--to", options.to, "The daemon that takes it, with the same credentials")->required();
  command.add_option("--to-tls-server-name", options.to_tls_server_name, "Its --tls-server-name, if that differs");
  command.add_option("--chunk-mib", options.chunk_mib, "Most MiB a message")->transform(whole(1, 1024));
}

void print_json(const Json& json, int indent = 2) {
  fmt::print("{}\n", json.dump(indent, ' ', false, Json::error_handler_t::replace));
}

std::string text_of(const auto& value) { return fmt::format("{}", value); }
std::string text_of(double value) { return value < 100 ? fmt::format("{:.3g}", value) : fmt::format("{:.0f}", value); }

std::string text_in(const Field& field) {
  return std::visit([](const auto& value) { return text_of(value); }, field.value);
}

Json json_of(const Report& report) {
  Json json;
  for (const Field& field : report) {
    std::string pointer = "/" + field.key;
    std::ranges::replace(pointer, '.', '/');
    std::visit([&](const auto& value) { json[Json::json_pointer(pointer)] = value; }, field.value);
  }
  return json;
}

void flush() {
  if (std::fflush(stdout) != 0) throw std::runtime_error(fmt::format("stdout: {}", std::strerror(errno)));
}

void print(const Report& report, bool as_json) {
  if (as_json) return print_json(json_of(report));
  for (const Field& field : report) fmt::print("{:<23}{}\n", field.key, text_in(field));
}

// One of a series of reports, as a table's row.
void print_line(const Report& report, bool as_json, uint32_t line) {
  const auto print_row = [&](auto cell) {
    for (const Field& field : report) fmt::print(" {:>9}", cell(field));
    fmt::print("\n");
  };
  if (!as_json && line % kLinesBetweenHeadings == 0) print_row(std::mem_fn(&Field::key));
  as_json ? print_json(json_of(report), -1) : print_row(text_in);
  flush();
}

// A name is a client's text, so it is shown as a JSON string, in ASCII.
void print_table(const char* title, std::vector<Report> rows, bool as_json) {
  Json list = Json::array();
  for (uint32_t line = 0; Report & row : rows) {
    list.push_back(json_of(row));
    if (row.back().key == "name")
      row.back().value = list.back()["name"].dump(-1, ' ', /*ensure_ascii=*/true, Json::error_handler_t::replace);
    if (!as_json) print_line(row, false, line++);
  }
  if (as_json) print_json({{title, list}});
}

int fail(const Arguments& arguments, int code, std::string cause) {
  if (arguments.json) print_json({{"ok", false}, {"error", cause}, {"exit_code", code}});
  std::ranges::replace_if(
      cause, [](unsigned char c) { return std::iscntrl(c) != 0; }, ' ');
  fmt::print(stderr, "attnctl: {}\n", cause);
  return code;
}

// Gives nothing if it has printed all there is.
std::optional<Report> parse_and_run(int argc, const char* const* argv, Arguments& arguments) {
  CLI::App app("Inspects, checks and drives an attnd daemon.", "attnctl");
  app.set_version_flag("--version", "attnctl " ATTND_VERSION);
  app.require_subcommand(0, 1)->fallthrough()->option_defaults()->always_capture_default();
  app.footer(kFooter);
  app.add_option("-a,--address", arguments.address, "HOST:PORT or unix:PATH")->envname("ATTND_ADDRESS");
  app.add_option("--timeout", arguments.timeout, "Seconds to wait for each answer")->check(between(0.001, 86400));
  app.add_flag("--json", arguments.json, "Print the result as JSON");
  add_credential_flags(app, arguments.credentials);
  app.add_subcommand("status", "Show the backend, the cache, its layers, its tiers and the limits");
  app.add_subcommand("smoke", "Extend, decode and fork a short sequence, and check every result");
  add_run_flags(*app.add_subcommand("run", "Attend over q, k and v from a file, and save the results"), arguments.run);
  add_load_flags(*app.add_subcommand("load", "Measure decoding from several clients"), arguments.load);
  add_top_flags(*app.add_subcommand("top", "Watch the daemon's traffic, a line a second"), arguments.top);
  app.add_subcommand("names", "List the open names, with their sequences, pages and idle time");
  app.add_subcommand("sequences", "List a name's sequences, with their tokens, pages and idle time")
      ->add_option("name", arguments.name, "The name to list")
      ->required();
  app.add_subcommand("close", "Forget a name, and release its sequences")
      ->add_option("name", arguments.name, "The name to close")
      ->required();
  app.add_subcommand("drop-prefixes", "Forget every published prefix");
  app.add_subcommand("save", "Save every name, sequence and prefix to a file")
      ->add_option("file", arguments.file, "On this host; an older one stays until this is whole")
      ->required();
  app.add_subcommand("restore", "Add the names, sequences and prefixes of a saved file")
      ->add_option("file", arguments.file, "On this host")
      ->required();
  add_move_flags(*app.add_subcommand("move", "Move a name's sequences to another daemon"), arguments.move);
  try {
    app.parse(argc, argv);
  } catch (const CLI::Success& answer) {
    app.exit(answer);
    return std::nullopt;
  } catch (const CLI::ParseError&) {
    arguments.json = std::count(argv, argv + argc, std::string_view("--json")) > 0;  // parsing may not have reached it
    throw;
  }
  if (arguments.address.empty()) throw BadUsage("--address is empty, but must be HOST:PORT or unix:PATH");

  const Daemon daemon{arguments.address, std::chrono::milliseconds(std::lround(arguments.timeout * 1000)),
                      arguments.credentials};
  if (app.got_subcommand("status")) return status(daemon);
  if (app.got_subcommand("top")) {
    top(daemon, arguments.top,
        [&, line = 0U](const Report& report) mutable { print_line(report, arguments.json, line++); });
    return std::nullopt;
  }
  if (app.got_subcommand("names")) {
    print_table("names", names(daemon), arguments.json);
    return std::nullopt;
  }
  if (app.got_subcommand("sequences")) {
    print_table("sequences", sequences(daemon, arguments.name), arguments.json);
    return std::nullopt;
  }
  if (app.got_subcommand("close")) return close(daemon, arguments.name);
  if (app.got_subcommand("drop-prefixes")) return drop_prefixes(daemon);
  catch_interrupts();
  if (app.got_subcommand("save")) return save(daemon, arguments.file);
  if (app.got_subcommand("restore")) return restore(daemon, arguments.file);
  if (app.got_subcommand("move")) return move(daemon, arguments.move);
  if (app.got_subcommand("smoke")) return smoke(daemon);
  if (app.got_subcommand("run")) return run(daemon, arguments.run);
  if (app.got_subcommand("load")) return load(daemon, arguments.load);
  throw BadUsage(
      "give a command: status, top, names, sequences, close, drop-prefixes, save, restore, move, smoke, run or load "
      "(see --help)");
}

int execute(int argc, const char* const* argv) {
  channel::divert_grpc_log([](std::string_view) {});  // a call's status says what went wrong
  Arguments arguments;
  try {
    if (const auto report = parse_and_run(argc, argv, arguments)) print(*report, arguments.json);
    flush();
    return EXIT_SUCCESS;
  } catch (const WrongResult& error) {
    return fail(arguments, kExitWrongResult, fmt::format("a wrong result: {}", error.what()));
  } catch (const MoveFailed& error) {
    return fail(arguments, error.was_refused ? kExitRefused : kExitNoAnswer, error.what());
  } catch (const client::OutcomeUnknown& error) {
    return fail(arguments, kExitNoAnswer, fmt::format("no answer from {}: {}", arguments.address, error.what()));
  } catch (const client::Refused& error) {
    return fail(arguments, kExitRefused, fmt::format("refused as {}", error.what()));
  } catch (const Interrupted& error) {
    return fail(arguments, kExitSignalBase + error.signal, error.what());
  } catch (const std::exception& error) {
    return fail(arguments, kExitBadInput, error.what());
  }
}

}  // namespace
}  // namespace attnd::attnctl

int main(int argc, char** argv) { return attnd::attnctl::execute(argc, argv); }
