// What the CPU backend asks of the operating system.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>

namespace attnd::cpu {

std::string processor_name();
// These two respect a container's limits.
uint32_t usable_cores();
uint64_t available_memory();

// Zeros that take no memory until they are written.
class Mapping {
 public:
  explicit Mapping(size_t bytes);
  Mapping(const Mapping&) = delete;
  Mapping& operator=(const Mapping&) = delete;
  ~Mapping();

  // For memory that is read all over, where the TLB would set the pace.
  void prefer_huge_pages();
  // Fills a stretch with what is NaN in every format.
  void poison(size_t offset, size_t bytes);

  template <typename T = std::byte>
  T* at(size_t offset = 0) const {
    return reinterpret_cast<T*>(static_cast<std::byte*>(data_) + offset);
  }
  size_t bytes() const { return bytes_; }

 private:
  void* data_;
  size_t bytes_;
};

}  // namespace attnd::cpu
