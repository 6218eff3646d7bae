#include "attnd/server/telemetry/logging.h"

#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/stdout_sinks.h>
#include <spdlog/spdlog.h>

#include "attnd/proto/channel/grpc_log.h"
#include "attnd/server/base/quote.h"

namespace attnd::server {
namespace {

// The message, as a JSON string.
class QuotedMessage : public spdlog::custom_flag_formatter {
 public:
  void format(const spdlog::details::log_msg& line, const std::tm& /*time*/, spdlog::memory_buf_t& to) override {
    to.append(json_string({line.payload.data(), line.payload.size()}));
  }

  std::unique_ptr<custom_flag_formatter> clone() const override { return std::make_unique<QuotedMessage>(); }
};

}  // namespace

void start_logging(const LogFlags& flags) {
  auto formatter = std::make_unique<spdlog::pattern_formatter>();
  formatter->add_flag<QuotedMessage>('*').set_pattern(
      flags.is_json ? R"({"time":"%Y-%m-%dT%H:%M:%S.%e%z","level":"%l","message":%*})" : "%Y-%m-%d %H:%M:%S.%e %l: %v");
  spdlog::set_default_logger(spdlog::stderr_logger_mt("attnd"));
  spdlog::set_formatter(std::move(formatter));
  spdlog::set_level(flags.level);
  channel::divert_grpc_log([](std::string_view line) { spdlog::debug("gRPC: {}", quote(line)); });
}

}  // namespace attnd::server
