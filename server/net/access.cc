#include "attnd/server/net/access.h"

#include <openssl/crypto.h>
#include <openssl/sha.h>
#include <spdlog/spdlog.h>
#include <strings.h>

#include "attnd/proto/channel/secrets.h"

namespace attnd::server {
namespace {

grpc::SslServerCredentialsOptions read_tls(const AccessFlags& flags) {
  grpc::SslServerCredentialsOptions tls(flags.tls_client_ca ? GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY
                                                            : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE);
  const std::string chain = channel::read_certificates(*flags.tls_cert);
  tls.pem_key_cert_pairs.push_back({channel::read_private_key(*flags.tls_key, chain), chain});
  if (flags.tls_client_ca) tls.pem_root_certs = channel::read_certificates(*flags.tls_client_ca);
  return tls;
}

}  // namespace

Access::Access(const AccessFlags& flags, const Listener& listener) {
  try {
    if (flags.tls_cert) tls_ = read_tls(flags);
    if (flags.token_file) token_ = digest_of(channel::read_token(*flags.token_file));
  } catch (const std::runtime_error& error) {
    throw BadFlag(error.what());
  }

  if (!listener.is_reachable_from_other_hosts()) return;
  if (!token_ && !flags.tls_client_ca && !flags.allow_unauthenticated) {
    throw BadFlag(fmt::format("other hosts can reach {}: give --token-file, --tls-client-ca or --allow-unauthenticated",
                              listener.address()));
  }
  if (token_ && !tls_) spdlog::warn("without --tls-cert, the token crosses the network in the clear");
}

std::shared_ptr<grpc::ServerCredentials> Access::credentials() const {
  return tls_ ? grpc::SslServerCredentials(*tls_) : grpc::InsecureServerCredentials();
}

// Digests are compared, and in constant time, so that the time tells of neither the token's bytes nor its length.
Objection Access::check(const grpc::ServerContext& context) const {
  if (!token_) return {};
  const auto found = context.client_metadata().find(channel::kAuthorizationKey);
  const std::string_view value =
      found == context.client_metadata().end() ? "" : std::string_view(found->second.data(), found->second.size());
  const size_t prefix = channel::kBearer.size();
  if (value.size() < prefix || strncasecmp(value.data(), channel::kBearer.data(), prefix) != 0) {
    return refuse(Reason::kUnauthenticated, "the call has no bearer token, but this daemon needs one");
  }
  if (CRYPTO_memcmp(digest_of(value.substr(prefix)).data(), token_->data(), token_->size()) != 0) {
    return refuse(Reason::kUnauthenticated, "the call's bearer token is not this daemon's");
  }
  return {};
}

Access::Digest Access::digest_of(std::string_view token) {
  Digest digest;
  SHA256(reinterpret_cast<const unsigned char*>(token.data()), token.size(), digest.data());
  return digest;
}

}  // namespace attnd::server
