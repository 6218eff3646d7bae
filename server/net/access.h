// Who may call: TLS, client certificates and the bearer token.
#pragma once

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>

#include <array>
#include <memory>
#include <optional>

#include "attnd/runtime/refuse.h"
#include "attnd/server/config/flags.h"
#include "attnd/server/host/listener.h"

namespace attnd::server {

class Access {
 public:
  // Reads the files. Throws BadFlag for a bad one, or if other hosts could call the listener unchecked.
  Access(const AccessFlags& flags, const Listener& listener);

  std::shared_ptr<grpc::ServerCredentials> credentials() const;
  // Objects unless the call has the token, or none is needed.
  Objection check(const grpc::ServerContext& context) const;

 private:
  using Digest = std::array<unsigned char, 32>;

  static Digest digest_of(std::string_view token);

  std::optional<grpc::SslServerCredentialsOptions> tls_;
  std::optional<Digest> token_;
};

}  // namespace attnd::server
