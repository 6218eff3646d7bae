#include "attnd/server/net/flow_window.h"

#include <grpcpp/version_info.h>

#if GRPC_CPP_VERSION_MAJOR == 1 && GRPC_CPP_VERSION_MINOR == 51
#define ATTND_GRPC_1_51

// In 1.51 only the bandwidth probe ever widens a connection's window from HTTP/2's 64 KiB. This hook, which gRPC keeps
// for its tests and installs no header for, sets what the probe concludes.
namespace grpc_core::chttp2 {
class TestOnlyTransportTargetWindowEstimatesMocker {
 public:
  virtual ~TestOnlyTransportTargetWindowEstimatesMocker() = default;
  virtual double ComputeNextTargetInitialWindowSizeFromPeriodicUpdate(double current) = 0;
};
extern TestOnlyTransportTargetWindowEstimatesMocker* g_test_only_transport_target_window_estimates_mocker;
}  // namespace grpc_core::chttp2
#endif

namespace attnd::server {

void fix_flow_window(grpc::ServerBuilder& builder) {
  static constexpr int kWindowBytes = 512 << 10;
  builder.AddChannelArgument(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, kWindowBytes);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, kWindowBytes);
#ifdef ATTND_GRPC_1_51
  struct Fixed final : grpc_core::chttp2::TestOnlyTransportTargetWindowEstimatesMocker {
    double ComputeNextTargetInitialWindowSizeFromPeriodicUpdate(double /*current*/) override { return kWindowBytes; }
  };
  grpc_core::chttp2::g_test_only_transport_target_window_estimates_mocker = new Fixed;  // gRPC's threads outlive main
#else
  builder.AddChannelArgument(GRPC_ARG_HTTP2_BDP_PROBE, 0);
#endif
}

}  // namespace attnd::server
