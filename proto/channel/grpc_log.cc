#include "attnd/proto/channel/grpc_log.h"

#include <google/protobuf/stubs/common.h>

// Both libraries went from logs of their own to Abseil's: protobuf in version 22, and gRPC in 1.65.
#if GOOGLE_PROTOBUF_VERSION < 4022000
#include <google/protobuf/stubs/logging.h>
#include <grpc/support/log.h>

void attnd::channel::divert_grpc_log(void (*log)(std::string_view line)) {
  static const auto to = log;
  gpr_set_log_function([](gpr_log_func_args* line) { to(line->message); });
  google::protobuf::SetLogHandler([](auto /*level*/, auto /*file*/, auto /*line*/, const auto& text) { to(text); });
}

#else
#include <absl/log/globals.h>
#include <absl/log/initialize.h>
#include <absl/log/log_sink.h>
#include <absl/log/log_sink_registry.h>

void attnd::channel::divert_grpc_log(void (*log)(std::string_view line)) {
  static const auto to = log;
  struct Sink : absl::LogSink {
    void Send(const absl::LogEntry& entry) override { to(entry.text_message()); }
  };
  absl::InitializeLog();
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kFatal);
  absl::AddLogSink(new Sink);  // never freed: gRPC's threads may log while the process exits
}

#endif
