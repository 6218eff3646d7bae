// The client's number formats and safetensors files.
#include <bit>
#include <cmath>

#include "attnd/client/safetensors.h"
#include "attnd/client/tensor.h"
#include "attnd/tests/daemon/harness/process.h"
#include "attnd/tests/reference/formats.h"
#include "attnd/tests/support/testing.h"

namespace attnd::testing {
namespace {

using namespace std::string_literals;

std::string file_with(const std::string& header, const std::string& data) {
  const uint64_t size = header.size();
  return std::string(reinterpret_cast<const char*>(&size), sizeof size) + header + data;
}

std::string file_with_q(const std::string& dtype, const std::string& shape, const std::string& offsets) {
  return file_with(R"({"q":{"dtype":")" + dtype + R"(","shape":)" + shape + R"(,"data_offsets":)" + offsets + "}}",
                   "1234");
}

TEST_CASE("Encoding rounds as the reference does, at every value, every tie and either side of it") {
  const v1::DType dtype = GENERATE(v1::DTYPE_F16, v1::DTYPE_BF16);
  const reference::Format format = reference::format_of(dtype);
  const float largest = reference::rounded(0x1.fffffep127F, format);
  std::vector<float> values;
  for (uint32_t high = 0; high < 1U << 20; ++high) {
    for (const uint32_t bits : {(high << 12) - 1, high << 12, (high << 12) + 1}) {
      if (std::abs(std::bit_cast<float>(bits)) <= largest) values.push_back(std::bit_cast<float>(bits));
    }
  }
  const v1::Tensor tensor = client::encode(values, {static_cast<uint32_t>(values.size())}, dtype);
  reference::round_all(values, format);
  CHECK((reference::decode(std::as_bytes(std::span(tensor.data())), format) == values));
  CHECK((client::decode(tensor) == values));

  const std::vector<float> special = client::decode(client::encode(std::vector{NAN, -INFINITY, 3.4e38F}, {3}, dtype));
  CHECK(std::isnan(special[0]));
  CHECK(special[1] == -INFINITY);
  CHECK(special[2] == INFINITY);
}

TEST_CASE("Tensor helpers throw on what does not fit") {
  const std::vector<float> values = {1, 2, 3, 4};
  CHECK_THROWS_AS(client::encode(values, {3}, v1::DTYPE_F32), std::invalid_argument);
  CHECK_THROWS_AS(client::encode(values, {4}, v1::DTYPE_FP8_E4M3), std::invalid_argument);
  const v1::Tensor tensor = client::encode(values, {2, 2}, v1::DTYPE_F16);
  CHECK(client::decode(client::slice(tensor, 1, 1)) == std::vector<float>{3, 4});
  CHECK_THROWS_AS(client::slice(tensor, 1, UINT32_MAX), std::out_of_range);
}

TEST_CASE("A safetensors file is read beside tensors of other types, and written in the format's bytes") {
  const TempFolder folder;
  const std::string header = R"({"__metadata__":{"by":"me"},"ids":{"dtype":"I8","shape":[1],"data_offsets":[0,1]},)"
                             R"("q":{"dtype":"BF16","shape":[1,2],"data_offsets":[1,5]}}  )";
  const std::string path = folder.write("in", file_with(header, "\x07\x80\x3f\x00\xc0"s));
  client::Safetensors contents = client::read_safetensors(path, {"q", "absent"});
  CHECK(contents.tensors.size() == 1);
  CHECK(client::decode(contents.tensors.at("q")) == std::vector<float>{1, -2});
  CHECK(contents.metadata.at("by") == "me");

  contents.metadata.clear();
  client::write_safetensors(path, contents);
  CHECK(read_file(path) ==
        file_with(R"({"q":{"data_offsets":[0,4],"dtype":"BF16","shape":[1,2]}}       )", "\x80\x3f\x00\xc0"s));
  CHECK_THROWS_WITH(client::write_safetensors(folder.path(), contents), ContainsSubstring("not a regular file"));
}

TEST_CASE("A broken safetensors file is an error that names it and the cause") {
  const TempFolder folder;
  for (const auto& [contents, cause] : std::vector<std::pair<std::string, std::string>>{
           {"", "ends early"},
           {"version https://git-lfs.github.com/spec/v1", "claims a header"},
           {std::string(8, '\xff'), "claims a header"},
           {file_with("{", ""), "parse error"},
           {file_with("[]", ""), "not a JSON object"},
           {file_with(R"({"q":{}})", ""), "dtype"},
           {file_with_q("F64", "[1]", "[0,8]"), "dtype is \"F64\""},
           {file_with_q("F32", "[-1]", "[0,4]"), "shape must be"},
           {file_with_q("F32", "[2147483648,2147483648]", "[0,0]"), "too large"},
           {file_with_q("F32", "[2]", "[0,4]"), "do not span"},
           {file_with_q("F32", "[1]", "[4]"), "do not span"},
           {file_with_q("F32", "[2]", "[0,8]"), "cut short"}}) {
    CHECK_THROWS_WITH(client::read_safetensors(folder.write("broken.st", contents), {"q"}),
                      ContainsSubstring("broken.st: ") && ContainsSubstring(cause));
  }
}

}  // namespace
}  // namespace attnd::testing
