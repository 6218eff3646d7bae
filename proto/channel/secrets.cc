#include "attnd/proto/channel/secrets.h"

#include <openssl/pem.h>

#include <algorithm>
#include <cerrno>
#include <cstdio>
#include <cstring>
#include <memory>
#include <stdexcept>

namespace attnd::channel {
namespace {

constexpr size_t kMostFileBytes = 4 << 20;
constexpr size_t kMostTokenBytes = 4096;  // half of what gRPC allows a call's metadata

template <typename T, auto Free>
using Owned = std::unique_ptr<T, decltype([](T* held) { Free(held); })>;

[[noreturn]] void fail(const std::string& path, const std::string& cause) {
  throw std::runtime_error(path + ": " + cause);
}

std::string read_text(const std::string& path) {
  const Owned<FILE, std::fclose> file(std::fopen(path.c_str(), "re"));
  if (!file) fail(path, std::strerror(errno));
  std::string text(kMostFileBytes + 1, '\0');
  text.resize(std::fread(text.data(), 1, text.size(), file.get()));
  if (std::ferror(file.get()) != 0) fail(path, std::strerror(errno));
  if (text.size() > kMostFileBytes) fail(path, "it has over 4 MiB, which is too much for a token or a PEM file");
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

template <typename T>
T* read_pem(const std::string& text, T* (*read)(BIO*, T**, pem_password_cb*, void*)) {
  const Owned<BIO, BIO_free> source(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
  const auto no_password = [](char*, int, int, void*) { return -1; };
  return read(source.get(), nullptr, no_password, nullptr);
}

}  // namespace

std::string read_token(const std::string& path) {
  constexpr const char* kWhiteSpace = " \t\r\n";
  std::string token = read_text(path);
  token.erase(token.find_last_not_of(kWhiteSpace) + 1).erase(0, token.find_first_not_of(kWhiteSpace));
  if (token.empty()) fail(path, "it is empty, but must hold a token");
  if (token.size() > kMostTokenBytes || !std::ranges::all_of(token, [](char c) { return c > ' ' && c <= '~'; })) {
    fail(path, "a token must be one word of up to 4096 printable ASCII characters");
  }
  return token;
}

std::string read_certificates(const std::string& path) {
  std::string text = read_text(path);
  if (!Owned<X509, X509_free>(read_pem(text, PEM_read_bio_X509))) fail(path, "it holds no certificate in PEM");
  return text;
}

std::string read_private_key(const std::string& path, const std::string& certificates) {
  std::string text = read_text(path);
  const Owned<EVP_PKEY, EVP_PKEY_free> key(read_pem(text, PEM_read_bio_PrivateKey));
  if (!key) fail(path, "it holds no private key in PEM, or one that needs a password");
  const Owned<X509, X509_free> certificate(read_pem(certificates, PEM_read_bio_X509));
  if (X509_check_private_key(certificate.get(), key.get()) != 1) fail(path, "it is not the certificate's key");
  return text;
}

}  // namespace attnd::channel
